"""What happens to a job's state when it gets a new owner, and when its `rollq run` ends."""

from rollq.workers.plan import control
from rollq.workers.plan.restoring import restored
from rollq.workers.plan.state import Ending, JobState, Owner


def taken_over(stored: JobState, now: float, steps: int, owner: Owner | None) -> JobState:
    """Returns the state with which a job goes on from the store's copy, to `steps` in all.

    The new `owner` is a `rollq run`, or None for the shared queue.
    """
    state = restored(stored, now)
    state.owner = owner
    control.resume(state, now, steps)
    return state


def close_run(state: JobState, now: float, ending: Ending, error: str) -> None:
    """Drops what went with a `rollq run`'s workers and ledger, and ends the job if it is active.

    A job that is paused or has ended stays so.
    """
    control.drop_all_units(state)
    state.holder = None
    state.yielding = False
    if state.is_active:
        control.end(state, now, ending, error)
