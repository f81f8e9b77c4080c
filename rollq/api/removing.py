"""Removes a job, in an order that is safe while other commands are at work on it."""

import itertools
import shutil

from rollq.api.lookup import Lookup, one_at_a_time
from rollq.api.status import JobStatus
from rollq.api.syncing import log_before_removal
from rollq.schemas.errors import InputError, RollqError
from rollq.workers.faults import Outage
from rollq.workers.ledger.redis_keys import OPEN, QUEUED
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.store.store import CannotDelete


def remove_job(lookup: Lookup, job_id: str, *, force: bool = False) -> None:
    """Deletes a stopped job from the ledger and the store, with its logs on this machine."""
    with one_at_a_time(job_id):
        job_store = lookup.job_store(job_id)
        # Before anything is deleted, as this raises if Redis is away.
        ledger = lookup.ledger if lookup.settings.redis_url else None
        status = _status_if_readable(lookup, job_id)
        if status and (status.is_active or status.worker):
            raise InputError(f"{job_id} is {status.state}. Run `rollq cancel {job_id}` first.")
        if ledger:
            _refuse_if_needed(ledger, job_id)
        if status and not force:
            log_before_removal(lookup, job_id)
        shared = job_store.shared_inputs()
        try:
            # Without its note a submit gives up, and without job.json a resume does.
            lookup.submissions.delete(job_id)
            job_store.delete("job.json")
        except CannotDelete as refusal:
            raise CannotDelete(f"{job_id} was not removed, as {refusal}") from None
        if ledger:
            ledger.delete(job_id)
        # From here on it is listed no more, however long the rest takes.
        job_store.delete("state.json")
        job_store.delete()
        if shared:
            shared.delete_unused()
    shutil.rmtree(lookup.settings.home / "logs" / job_id, ignore_errors=True)


def _refuse_if_needed(ledger: RedisLedger, job_id: str) -> None:
    for job in itertools.chain(ledger.board.listings(QUEUED), ledger.board.listings(OPEN)):
        if job.is_active and job.source_id == job_id:
            raise InputError(
                f"{job.id} has yet to copy its model from {job_id}. Wait until it has started, "
                f"or run `rollq cancel {job.id}` first."
            )


def _status_if_readable(lookup: Lookup, job_id: str) -> JobStatus | None:
    """Returns the job's status, or None if it is incomplete, corrupt or too new."""
    try:
        return lookup.find(job_id).status()
    except Outage:
        raise
    except RollqError:
        return None
