"""Rebuilds a job's state from the store's copy, after the ledger lost it or went back in time."""

from rollq.workers.plan.control import note
from rollq.workers.plan.state import JobState


def is_ahead(stored: JobState, state: JobState) -> bool:
    """Returns whether the store's copy of a job has got further than the ledger's."""
    return _progress(stored) > _progress(state)


def restored(stored: JobState, now: float) -> JobState:
    """Returns the job as the store has it: without its batches, claims and holder."""
    state = stored.model_copy(deep=True)
    state.units = {}
    state.holder = None
    state.yielding = False
    state.tracking.lease = None
    if state.state == "running":
        state.state = "queued"
    state.restores += 1
    note(state, now, f"Read from the store, at step {state.step}.")
    return state


def restore(state: JobState, now: float, stored: JobState) -> None:
    """Replaces the job's state with the store's copy, if that is ahead."""
    if is_ahead(stored, state):
        for name, value in restored(stored, now):
            setattr(state, name, value)


def _progress(state: JobState) -> tuple[int, int, int]:
    return state.restores, state.step, state.published_step
