"""Checks that a job can be resumed, and to how many steps."""

from rollq.api.lookup import Found
from rollq.api.status import is_here
from rollq.schemas.errors import InputError


def steps_to_resume(found: Found, steps: int | None, *, force: bool) -> int:
    """Returns the job's length once it is resumed, or raises if it cannot be resumed.

    `force` takes the job from a `rollq run` on another machine, which may have ended unseen.
    """
    state = found.state
    owner = state.owner
    if owner and found.is_in_a_run and (is_here(owner) or not force):
        fix = "" if is_here(owner) else " If that has ended, resume it with --force."
        raise InputError(f"{state.id} belongs to process {owner.pid} on {owner.host}.{fix}")
    if steps is not None and steps < state.steps:
        raise InputError(f"a job can only be made longer. Give at least its {state.steps} steps.")
    length = steps or state.steps
    if state.state == "succeeded" and state.step >= length:
        raise InputError(
            f"{state.id} has finished its {state.steps} steps. To train on, give more with --steps."
        )
    found.job_store.read_job(state)  # Refuses one that is corrupt or too new.
    return length
