"""Rebuilds a job's state from the store's copy, after the ledger lost it or went back in time."""

from rollq.workers.plan.control import note
from rollq.workers.plan.state import JobState


def is_ahead(stored: JobState, state: JobState) -> bool:
    def place(copy: JobState) -> tuple[int, int, int]:
        return copy.restores, copy.step, copy.published_step

    return place(stored) > place(state)


def restored(stored: JobState, now: float) -> JobState:
    """The job as the store has it: without its batches, claims and holder."""
    state = stored.model_copy(deep=True)
    state.units, state.holder, state.yielding, state.tracking.lease = {}, None, False, None
    state.state = "queued" if state.state == "running" else state.state
    state.restores += 1
    note(state, now, f"Read from the store, at step {state.step}.")
    return state


def restore(state: JobState, now: float, stored: JobState) -> None:
    if is_ahead(stored, state):
        for name, value in restored(stored, now):
            setattr(state, name, value)
