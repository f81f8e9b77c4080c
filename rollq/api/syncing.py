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
from rollq.workers.plan.outbox.tracking import MLFLOW_LANES, lanes_with_work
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
    _check_can_sync(found, lookup.settings)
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
    if lacks_in_mlflow(state) and _is_for_this_mlflow(lookup.settings, state):
        if _is_run_deleted(lookup.settings, state):
            return
        state = _finish(lookup, ledger, job_id)
    if lacks_in_mlflow(state):
        raise RollqError(
            f"{job_id} was not removed, as MLflow does not have all of it: "
            f"{state.tracking.error or 'an upload failed.'} Mend that and run `rollq sync "
            f"{job_id}`, or do without: `rollq rm --force {job_id}`."
        )
    if uploads.lacks_model(state):
        logger.warning("MLflow never got the model of %s.", job_id)


def lacks_in_mlflow(state: JobState) -> bool:
    """Says whether any point or artifact of the job is still on its way."""
    return not set(MLFLOW_LANES).isdisjoint(lanes_with_work(state))


def _check_can_sync(found: Found, settings: Settings) -> None:
    """Raises if this terminal seems to lack the settings of the job's pool."""
    state = found.state
    if found.is_lost and state.is_active:
        raise InputError(
            f"{state.id} is not in this Redis, and may be running in another. Check "
            f"ROLLQ_REDIS_URL, or else run `rollq resume {state.id}` or `rollq cancel {state.id}`."
        )
    server = state.tracking.server
    if not settings.tracking_uri and server not in (None, server_name(settings)):
        raise InputError(
            f"{state.id} is logged to {server}. Set MLFLOW_TRACKING_URI to that, or to the server "
            "that the job is to move to."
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
        elif not lacks_in_mlflow(state) or not ledger.live_workers():
            return
        if state.tracking.error:
            return
        notice.show_if_due()
        time.sleep(POLL_SECONDS)


def _finish(lookup: Lookup, ledger: Ledger, job_id: str) -> JobState:
    """Logs the rest of the job from this process, as far as it can, and returns the job's state."""
    # Notices are left to the workers, which have the webhook's URL.
    name = f"sync-{secrets.token_hex(4)}"
    outbox = Outbox(ledger, lookup.store, lookup.settings, name, MLFLOW_LANES)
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
