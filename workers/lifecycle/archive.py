"""Keeps the store and the ledger in step, in both directions, and deletes what nothing needs."""

from rollq.workers.faults import Corrupt
from rollq.workers.ledger.ledger import Ledger
from rollq.workers.plan import transitions
from rollq.workers.plan.control import note
from rollq.workers.plan.planner import sampling_version
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore


def archive(ledger: Ledger, files: JobStore, job_id: str) -> JobState:
    """Any process may call this at any time. The store then holds the state that is returned."""
    state = reconcile(ledger, files, job_id)
    for step in range(state.archived_step + 1, state.step + 1):
        files.flush(state.records[step].rollouts.folder)
        if step <= state.published_step:
            files.write_record(state.records[step])
    for evaluation in state.evaluations.values():
        files.write_evaluation(evaluation)
    ledger.change(job_id, transitions.mark_archived, state.published_step, state.evaluated_step)
    # Two writers may race, so the copy is written until it is seen to be the latest.
    written = None
    while _progress(state := ledger.read(job_id)) != written:
        files.write_state(state)
        written = _progress(state)
    _delete_unneeded(files, state)
    return state


def reconcile(ledger: Ledger, files: JobStore, job_id: str) -> JobState:
    """The job's state, once a ledger that has lost its latest writes has caught up."""
    # In this order, so that the store's copy can only be ahead if the ledger has gone back.
    try:
        stored, state = files.read_state(), ledger.read(job_id)
    except Corrupt:
        files.write_state(state := ledger.read(job_id))
        return state
    if not is_ahead(stored, state):
        return state
    if stored.owner != state.owner:
        ledger.delete(job_id)  # It was resumed elsewhere while this Redis was away.
    else:
        ledger.change(job_id, restore, stored)
    return ledger.read(job_id)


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


def _delete_unneeded(files: JobStore, state: JobState) -> None:
    """Never past this step, as the state may be old by now and the job far ahead."""
    oldest = min(sampling_version(state, state.step + 1) - state.is_active, state.published_step)
    needed = [r for step, r in state.records.items() if step >= oldest or step == state.best_step]
    kept = {folder for record in needed for folder in record.version_folders}
    for checkpoint in state.checkpoints.values():
        kept |= {checkpoint.manifest.folder, *checkpoint.versions}
    files.delete_folders("versions", state.published_step, kept)
    # This step's may be on its way.
    files.delete_folders("checkpoints", state.step - 1, kept)


def _progress(state: JobState) -> tuple[object, ...]:
    finished = state.step, state.published_step, state.evaluated_step, list(state.checkpoints)
    return finished, state.changes, state.tracking.run_id, state.tracking.changes
