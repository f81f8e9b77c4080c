"""Keeps the store and the ledger in step, in both directions, and deletes what nothing needs."""

from rollq.workers.faults import Corrupt
from rollq.workers.ledger.ledger import Ledger
from rollq.workers.plan import committing
from rollq.workers.plan.planner import sampling_version
from rollq.workers.plan.restoring import is_ahead, restore
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore


def archive(ledger: Ledger, job_store: JobStore, job_id: str) -> JobState:
    """Copies what the job has committed to the store, and returns the state that is then there.

    Any process may call this at any time.
    """
    state = reconcile(ledger, job_store, job_id)
    for record in ledger.change(job_id, committing.unarchived_records):
        job_store.flush(record.rollouts.folder)
        if record.pass_rates:
            job_store.flush(record.pass_rates.folder)
        if record.version:
            job_store.write_record(record)
    for evaluation in state.evaluations.values():
        job_store.write_evaluation(evaluation)
    ledger.change(job_id, committing.mark_archived, state.published_step, state.evaluated_step)
    state = _write_latest_state(ledger, job_store, job_id)
    _delete_unneeded(job_store, state)
    return state


def reconcile(ledger: Ledger, job_store: JobStore, job_id: str) -> JobState:
    """Catches the ledger up with the store if it lost its latest writes, and returns the state."""
    try:
        # In this order, so that the store's copy can only be ahead if the ledger has gone back.
        stored = job_store.read_state()
        state = ledger.read(job_id)
    except Corrupt:
        state = ledger.read(job_id)
        job_store.write_state(state)
        return state
    if not is_ahead(stored, state):
        return state
    if stored.owner != state.owner:
        ledger.delete(job_id)  # It was resumed elsewhere while this Redis was away.
    else:
        ledger.change(job_id, restore, stored)
    return ledger.read(job_id)


def _write_latest_state(ledger: Ledger, job_store: JobStore, job_id: str) -> JobState:
    """Copies the ledger's state to the store, and returns it.

    Two writers may race, so the copy is written until it is seen to be the latest.
    """
    written = None
    while True:
        # The ledger may go back at any moment, and must not take the store's copy with it.
        state = reconcile(ledger, job_store, job_id)
        if _progress(state) == written:
            return state
        job_store.write_state(state)
        written = _progress(state)


def _progress(state: JobState) -> tuple[object, ...]:
    """Picks the parts of a state in which the store's copy must not lag."""
    return (
        state.step,
        state.published_step,
        state.evaluated_step,
        list(state.checkpoints),
        state.changes,
        state.tracking.run_id,
        state.tracking.changes,
        state.is_logged,
    )


def _delete_unneeded(job_store: JobStore, state: JobState) -> None:
    """Deletes the versions and checkpoints that nothing needs.

    It never goes past the state's step, as the state may be old and the job far ahead.
    """
    kept = _needed_folders(state)
    job_store.delete_folders("versions", up_to=state.published_step, keep=kept)
    # This step's checkpoint may be on its way.
    job_store.delete_folders("checkpoints", up_to=state.step - 1, keep=kept)
    if state.state == "succeeded" and not state.steps:
        # Nothing goes on from an evaluation, and each would leave a whole model behind.
        job_store.delete_starting_weights(state)


def _needed_folders(state: JobState) -> set[str]:
    """Collects the folders of the versions in use or marked, and of the checkpoints."""
    oldest = sampling_version(state, state.step + 1)
    if state.is_active:
        oldest -= 1  # A version stays for one step after its last use.
    oldest = min(oldest, state.published_step)
    folders: set[str] = set()
    for step, record in state.records.items():
        if step >= oldest or step in state.marked_steps:
            folders.update(record.version_folders)
    for checkpoint in state.checkpoints.values():
        folders.add(checkpoint.manifest.folder)
        folders.update(checkpoint.versions)
    return folders
