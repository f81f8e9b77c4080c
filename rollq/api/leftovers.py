"""Tells what a killed `submit` or `rm` left in the store from a job, and from a live submit."""

import contextlib
import time

from rollq.api.lookup import Lookup
from rollq.schemas.errors import RollqError
from rollq.workers.lifecycle.owners import is_gone, is_here
from rollq.workers.lifecycle.submit import is_made_like_an_id
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.shared_inputs import SharedInputs
from rollq.workers.store.submissions import note_path

# A process of another machine counts as dead once it has written nothing for so long.
SILENT_SECONDS = 24 * 3600


def is_killed_submit(lookup: Lookup, job_id: str) -> bool:
    """Says whether the job has the note of a submit whose process is known to have ended."""
    submission = lookup.submissions.read(job_id)
    return bool(submission and submission.process and is_gone(submission.process))


def is_leftover(lookup: Lookup, job_id: str) -> bool:
    """Says whether what the store has under this id is no job, and will not become one."""
    if not (is_made_like_an_id(job_id) or lookup.submissions.read(job_id)):
        return False  # The store may be a folder that also holds its owner's files.
    job_store = JobStore(lookup.store, job_id)
    # Once more after the process is known to be dead, as it may have finished in between.
    return _is_no_job(lookup, job_store) and (
        _is_abandoned(lookup, job_store) and _is_no_job(lookup, job_store)
    )


def delete_leftover(lookup: Lookup, job_id: str) -> None:
    submission = lookup.submissions.read(job_id)
    # The note goes last, so that the rest is still known as a leftover if this is cut short.
    JobStore(lookup.store, job_id).delete()
    lookup.submissions.delete(job_id)
    if submission and submission.sweep:
        SharedInputs(lookup.store, submission.sweep).delete_unused()


def delete_killed_submits(lookup: Lookup) -> None:
    """Deletes what this machine's killed submits left, if it can. It lists only the notes."""
    with contextlib.suppress(RollqError, OSError):
        for job_id in lookup.submissions.job_ids():
            if not is_killed_submit(lookup, job_id):
                continue
            if is_leftover(lookup, job_id):
                delete_leftover(lookup, job_id)
            else:
                lookup.submissions.delete(job_id)


def _is_no_job(lookup: Lookup, job_store: JobStore) -> bool:
    names = set(job_store.names())
    # With these two it has trained, and only its state is missing. That can be restored.
    has_trained = {"job.json", "rollouts"} <= names
    if "state.json" in names or has_trained:
        return False
    return lookup.state_in_ledger(job_store.job_id) is None


def _is_abandoned(lookup: Lookup, job_store: JobStore) -> bool:
    submission = lookup.submissions.read(job_store.job_id)
    process = submission.process if submission else None
    if process and is_here(process):
        return is_gone(process)
    noted_at = lookup.store.modified_at(note_path(job_store.job_id))
    return time.time() - max(noted_at, job_store.modified_at()) > SILENT_SECONDS
