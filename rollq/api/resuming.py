"""Checks that a job can be resumed, and puts it back into the queue."""

import contextlib
import time

from rollq.api.lookup import Found
from rollq.schemas.errors import InputError
from rollq.workers.ledger.ledger import Ledger, UnknownJob
from rollq.workers.lifecycle.archive import reconcile
from rollq.workers.lifecycle.owners import is_here
from rollq.workers.plan import control, ownership
from rollq.workers.plan.restoring import is_ahead


def steps_to_resume(found: Found, steps: int | None, *, force: bool) -> int:
    """Returns the job's length once it is resumed, or raises if it cannot be resumed.

    `force` takes the job from a `rollq run` on another machine, which may have ended unseen.
    """
    state = found.state
    owner = state.owner
    if owner and found.is_in_a_run and (is_here(owner) or not force):
        fix = "" if is_here(owner) else " If that has ended, resume it with --force."
        raise InputError(f"{state.id} belongs to process {owner.pid} on {owner.host}.{fix}")
    if not state.steps and (steps or state.state == "succeeded"):
        raise InputError(f"{state.id} only evaluates, and has no step to go on from. Submit a job.")
    if steps is not None and steps < state.steps:
        raise InputError(f"a job can only be made longer. Give at least its {state.steps} steps.")
    length = steps or state.steps
    if state.state == "succeeded" and state.step >= length:
        raise InputError(
            f"{state.id} has finished its {state.steps} steps. To train on, give more with --steps."
        )
    found.job_store.read_job(state)  # Refuses one that is corrupt or too new.
    return length


def requeue(found: Found, ledger: Ledger, steps: int) -> None:
    """Lets a job go on in the queue. Other machines may resume or remove it at the same time."""
    job_id = found.state.id
    if found.ledger:
        reconcile(ledger, found.job_store, job_id)
        ledger.change(job_id, control.resume, steps)
        return
    state = ownership.taken_over(found.state, time.time(), steps, owner=None)
    with contextlib.suppress(UnknownJob):
        # An entry from before a `rollq run` had the job goes. That of another resume stays.
        if is_ahead(state, ledger.read(job_id)):
            ledger.delete(job_id)
    ledger.create(state)
    # `rm` deletes job.json before the ledger's entry, so one of us sees what the other did.
    if "job.json" not in found.job_store.names():
        ledger.delete(job_id)
        raise InputError(f"{job_id} was removed meanwhile.")
    ledger.change(job_id, control.resume, steps)
    found.job_store.write_state(ledger.read(job_id))
