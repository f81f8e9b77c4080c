"""Keeps the store and the ledger in step, in both directions, and deletes what nothing needs."""

from rollq.workers.faults import Corrupt
from rollq.workers.ledger.ledger import Ledger
from rollq.workers.plan import transitions
from rollq.workers.plan.planner import sampling_version
from rollq.workers.plan.restoring import is_ahead, restore
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore


def archive(ledger: Ledger, job_store: JobStore, job_id: str) -> JobState:
    """Any process may call this at any time. The store then holds the state that is returned."""
    state = reconcile(ledger, job_store, job_id)
    for step in range(state.archived_step + 1, state.step + 1):
        job_store.flush(state.records[step].rollouts.folder)
        if step <= state.published_step:
            job_store.write_record(state.records[step])
    for evaluation in state.evaluations.values():
        job_store.write_evaluation(evaluation)
    ledger.change(job_id, transitions.mark_archived, state.published_step, state.evaluated_step)
    # Two writers may race, so the copy is written until it is seen to be the latest.
    written = None
    while _progress(state := ledger.read(job_id)) != written:
        job_store.write_state(state)
        written = _progress(state)
    _delete_unneeded(job_store, state)
    return state


def reconcile(ledger: Ledger, job_store: JobStore, job_id: str) -> JobState:
    """The job's state, once a ledger that has lost its latest writes has caught up."""
    # In this order, so that the store's copy can only be ahead if the ledger has gone back.
    try:
        stored, state = job_store.read_state(), ledger.read(job_id)
    except Corrupt:
        job_store.write_state(state := ledger.read(job_id))
        return state
    if not is_ahead(stored, state):
        return state
    if stored.owner != state.owner:
        ledger.delete(job_id)  # It was resumed elsewhere while this Redis was away.
    else:
        ledger.change(job_id, restore, stored)
    return ledger.read(job_id)


def _delete_unneeded(job_store: JobStore, state: JobState) -> None:
    """Never past this step, as the state may be old by now and the job far ahead."""
    oldest = min(sampling_version(state, state.step + 1) - state.is_active, state.published_step)
    needed = [r for step, r in state.records.items() if step >= oldest or step == state.best_step]
    kept = {folder for record in needed for folder in record.version_folders}
    for checkpoint in state.checkpoints.values():
        kept |= {checkpoint.manifest.folder, *checkpoint.versions}
    job_store.delete_folders("versions", state.published_step, kept)
    # This step's may be on its way.
    job_store.delete_folders("checkpoints", state.step - 1, kept)


def _progress(state: JobState) -> tuple[object, ...]:
    finished = state.step, state.published_step, state.evaluated_step, list(state.checkpoints)
    return finished, state.changes, state.tracking.run_id, state.tracking.changes
