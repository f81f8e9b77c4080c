"""Brings a job's MLflow run up to date from the store: for `rollq sync`, and before `rollq rm`."""

import logging
import secrets
import time

from rollq.api.lookup import Found, Lookup
from rollq.schemas.errors import InputError, RollqError
from rollq.workers.faults import Outage
from rollq.workers.ledger.ledger import Ledger, UnknownJob
from rollq.workers.ledger.memory_ledger import MemoryLedger
from rollq.workers.lifecycle.archive import reconcile
from rollq.workers.plan import ownership
from rollq.workers.plan.outbox import turns, uploads
from rollq.workers.plan.outbox.tracking import lanes_with_work
from rollq.workers.plan.state import JobState
from rollq.workers.settings import Settings
from rollq.workers.tracking.mlflow_run import MlflowRun
from rollq.workers.tracking.mlflow_setup import server_name
from rollq.workers.tracking.outbox import Outbox

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.1
# After this long, a command says what it waits for.
QUIET_SECONDS = 3.0


def sync(lookup: Lookup, job_id: str) -> JobState:
    """Logs all that MLflow lacks of a job, in a new run if need be, and returns the job's state.

    The workers of a job that is under way are only asked to.
    """
    found = lookup.find(job_id)
    status = found.status()
    if status.is_active and not found.ledger:
        raise InputError(f"{job_id} is {status.state} elsewhere, and is logged from there.")
    ledger = _ledger_of(found)
    ledger.change(job_id, uploads.ask_again)
    if status.is_active or status.worker:
        return ledger.read(job_id)
    _leave_to_workers(found, lookup.settings)
    return _finish(lookup, ledger, job_id)


def log_before_removal(lookup: Lookup, job_id: str) -> None:
    """Returns once MLflow has all of a stopped job, or raises if it cannot be given that."""
    try:
        found = lookup.find(job_id)
        if "job.json" not in found.job_store.names():
            return  # An earlier removal has got that far.
        found.job_store.read_job(found.state)
    except Outage:
        raise
    except RollqError:
        return  # It is incomplete, corrupt or too new, so nothing of it can be logged.
    ledger = _ledger_of(found)
    _leave_to_workers(found, lookup.settings)
    state = ledger.read(job_id)
    if not state.is_logged and _is_for_this_mlflow(lookup.settings, state):
        if _is_run_deleted(lookup.settings, state):
            return
        state = _finish(lookup, ledger, job_id)
    if {"points", "uploads"} & set(lanes_with_work(state)):
        problem = f"MLflow does not have all of it: {state.tracking.error or 'an upload failed.'}"
    elif uploads.lacks_model(state):
        problem = "MLflow does not have its model. `rollq status` says why."
    else:
        return
    raise RollqError(
        f"{job_id} was not removed, as {problem} Mend that and run `rollq sync {job_id}`, or do "
        f"without: `rollq rm --force {job_id}`."
    )


def _ledger_of(found: Found) -> Ledger:
    """Returns the ledger that has the job, or else one in memory with the store's copy."""
    state = found.state
    if found.ledger:
        reconcile(found.ledger, found.job_store, state.id)
        return found.ledger
    status = found.status()
    if state.is_active and status.error:
        ownership.close_run(state, time.time(), "failed", status.error)  # It was abandoned.
    turns.end_turns(state, time.time())
    ledger = MemoryLedger()
    ledger.create(state)
    return ledger


def _leave_to_workers(found: Found, settings: Settings) -> None:
    """Waits while the pool's workers get on with the job's outbox, as they have its settings."""
    ledger = found.ledger
    job_id = found.state.id
    notice = _WaitNotice(job_id)
    seen_at = time.monotonic()
    while ledger and time.monotonic() < seen_at + settings.lease_seconds:
        state = ledger.read(job_id)
        if ledger.change(job_id, turns.is_in_a_turn):
            seen_at = time.monotonic()
        elif state.is_logged or not ledger.live_workers():
            return
        if state.tracking.has_error:
            return
        notice.show_if_due()
        time.sleep(POLL_SECONDS)


def _finish(lookup: Lookup, ledger: Ledger, job_id: str) -> JobState:
    """Empties the job's outbox from this process, as far as it can, and returns the job's state."""
    outbox = Outbox(ledger, lookup.store, lookup.settings, f"sync-{secrets.token_hex(4)}")
    try:
        outbox.finish(job_id, _WaitNotice(job_id).show_if_due)
        return ledger.read(job_id)
    except UnknownJob:
        raise InputError(f"{job_id} was resumed or removed meanwhile.") from None


def _is_for_this_mlflow(settings: Settings, state: JobState) -> bool:
    """Says whether logging from here cannot start the job's run in the wrong MLflow."""
    tracking = state.tracking
    return tracking.run_id is not None or tracking.server in (None, server_name(settings))


def _is_run_deleted(settings: Settings, state: JobState) -> bool:
    """Says whether the user has deleted the job's run, and so wants no other."""
    try:
        return state.tracking.run_id is not None and MlflowRun.find(settings, state) is None
    except Exception:
        return False  # Logging will meet the same error, and record it.


class _WaitNotice:
    """A line that says what a command waits for, shown once if that takes long."""

    def __init__(self, job_id: str) -> None:
        self._job_id = job_id
        self._due_at: float | None = time.monotonic() + QUIET_SECONDS

    def show_if_due(self) -> None:
        if self._due_at and time.monotonic() > self._due_at:
            logger.warning("Waiting for MLflow to get the rest of %s.", self._job_id)
            self._due_at = None
