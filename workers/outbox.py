"""Moves committed statistics to MLflow, in order, however long it was away."""

import contextlib
import importlib
import logging
import time

from rollq.schemas.errors import describe
from rollq.workers.archive import archive
from rollq.workers.job_store import JobStore
from rollq.workers.leases import is_free
from rollq.workers.ledger import Ledger
from rollq.workers.mlflow_setup import connect
from rollq.workers.settings import Settings
from rollq.workers.state import JobState, Lease
from rollq.workers.store import Store

logger = logging.getLogger(__name__)

LEASE_SECONDS = 20.0
RETRY_SECONDS = 5.0
# Then the other jobs get their turn.
STEPS_A_TURN = 50


class _LeaseLost(Exception):
    pass


class Outbox:
    def __init__(self, ledger: Ledger, store: Store, settings: Settings, worker: str) -> None:
        self._ledger, self._store, self._settings, self._worker = ledger, store, settings, worker
        self._retry_at: dict[str, float] = {}

    def warm_up(self) -> None:
        importlib.import_module("rollq.workers.mlflow_run")
        with contextlib.suppress(Exception):  # `drain` will meet the same error, and report it.
            connect(self._settings)

    def drain(self, job_id: str, alone: bool = False) -> None:
        """Logs what is new. `alone` says that no other process is left to hold the lease."""
        if not alone and time.monotonic() < self._retry_at.get(job_id, 0):
            return
        if not self._ledger.change(job_id, _take_lease, self._worker, alone):
            return
        files = JobStore(self._store, job_id)
        with contextlib.suppress(_LeaseLost):
            # Only what the store has: a step that was lost with Redis would be logged twice.
            state = archive(self._ledger, files, job_id)
            try:
                self._log(state, files, state.step if alone else state.tracking.step + STEPS_A_TURN)
                self._note(job_id, error=None, lease=None)
            except _LeaseLost:
                raise
            except Exception as error:
                logger.info("%s: MLflow is behind: %s", job_id, describe(error))
                self._retry_at[job_id] = time.monotonic() + RETRY_SECONDS
                self._note(job_id, error=type(error).__name__, lease=None)
            if state.tracking.changes != state.changes:
                archive(self._ledger, files, job_id)

    def _log(self, state: JobState, files: JobStore, up_to: int) -> None:
        # Importing MLflow takes seconds and memory, which only the worker that logs should pay.
        from rollq.workers.mlflow_run import MlflowRun

        run = MlflowRun(self._settings, state, files.read_job(state))
        self._note(state.id, run_id=run.run_id, experiment_id=run.experiment_id)
        for step in range(state.tracking.step + 1, min(up_to, state.step) + 1):
            record = files.read_record(state, step)
            run.log_step(record, files.read_rollouts(record))
            self._note(state.id, step=step)
        for evaluation in files.read_evaluations(state, after=state.tracking.evaluated_step):
            run.log_evaluation(evaluation, files.read_rollouts(evaluation))
            self._note(state.id, evaluated_step=evaluation.step)
        run.log_warnings(state)
        # A run must not look finished while points are still to come.
        if state.tracking.changes != state.changes and (state.is_active or up_to >= state.step):
            run.log_state(state)
            self._note(state.id, changes=state.changes)

    def _note(self, job_id: str, **changes: object) -> None:
        def note(state: JobState, now: float) -> bool:
            if not (lease := state.tracking.lease) or lease.worker != self._worker:
                return False
            lease.expires = now + LEASE_SECONDS
            state.tracking = state.tracking.model_copy(update=changes)
            return True

        if not self._ledger.change(job_id, note):
            raise _LeaseLost


def _take_lease(state: JobState, now: float, worker: str, alone: bool) -> bool:
    lease = state.tracking.lease
    if state.is_logged or not (alone or is_free(lease, now) or (lease and lease.worker == worker)):
        return False
    state.tracking.lease = Lease(worker=worker, expires=now + LEASE_SECONDS)
    return True
