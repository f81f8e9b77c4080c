"""Rebuilds a job's state from the store's copy, after the ledger lost it or went back in time."""

from rollq.workers.plan.control import drop_all_units, note
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Units


def is_ahead(stored: JobState, state: JobState) -> bool:
    """Returns whether the store's copy of a job has anything that the ledger's has lost."""
    if stored.restores != state.restores:
        return stored.restores > state.restores
    has_further_steps = (stored.step, stored.published_step) > (state.step, state.published_step)
    # Such as a pause or a cancellation.
    return has_further_steps or stored.changes > state.changes


def restored(stored: JobState, now: float) -> JobState:
    """Returns the job as the store has it: without its batches, claims and holder."""
    state = stored.model_copy(update={"units": Units()}).model_copy(deep=True)
    drop_all_units(state)
    state.holder = None
    state.yielding = False
    state.tracking.leases = {}
    if state.state == "running":
        state.state = "queued"
    state.restores += 1
    note(state, now, f"Read from the store, at step {state.step}.")
    return state


def restore(state: JobState, now: float, stored: JobState) -> None:
    """Replaces the job's state with the store's copy, if that is ahead."""
    if not is_ahead(stored, state):
        return
    drop_all_units(state)
    state.units.drop_spans(up_to=max(state.step, stored.step) + 1)
    for name, value in restored(stored, now):
        if name != "units":
            setattr(state, name, value)
