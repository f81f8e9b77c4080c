"""Checks that a job can go on, and makes the state with which it does."""

import time

from rollq.api.lookup import Found
from rollq.api.status import is_here
from rollq.schemas.errors import InputError
from rollq.workers.plan import control
from rollq.workers.plan.restoring import restored
from rollq.workers.plan.state import JobState, Owner


def steps_to_resume(found: Found, steps: int | None, force: bool) -> int:
    """The job's length from now on. Raises if it cannot be resumed."""
    state = found.state
    if state.owner and found.is_in_a_run and (is_here(state.owner) or not force):
        fix = "" if is_here(state.owner) else " If that has ended, resume it with --force."
        raise InputError(
            f"{state.id} belongs to process {state.owner.pid} on {state.owner.host}.{fix}"
        )
    if steps is not None and steps < state.steps:
        raise InputError(f"a job can only be made longer. Give at least its {state.steps} steps.")
    if state.state == "succeeded" and state.step >= (steps or state.steps):
        raise InputError(
            f"{state.id} has finished its {state.steps} steps. To train on, give more with --steps."
        )
    found.job_store.read_job(state)  # Refuses one that is corrupt or too new.
    return steps or state.steps


def resumed_from_store(found: Found, steps: int, owner: Owner | None) -> JobState:
    state = restored(found.state, now := time.time())
    state.owner = owner
    control.resume(state, now, steps)
    return state
