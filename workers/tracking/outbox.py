"""Moves committed statistics to MLflow, in order, however long it was away."""

import contextlib
import importlib
import logging
import time
from typing import TYPE_CHECKING

from rollq.schemas.errors import describe
from rollq.workers.background import Repeating
from rollq.workers.ledger.ledger import Ledger
from rollq.workers.lifecycle.archive import archive
from rollq.workers.lifecycle.model_card import model_card
from rollq.workers.plan.leases import is_free
from rollq.workers.plan.state import JobState, Lease, Span
from rollq.workers.settings import Settings
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from rollq.workers.tracking.mlflow_setup import connect
from rollq.workers.tracking.usage import READING_SECONDS, ByWorker

if TYPE_CHECKING:
    from rollq.workers.tracking.mlflow_run import MlflowRun

logger = logging.getLogger(__name__)

LEASE_SECONDS = 20.0
RETRY_SECONDS = 5.0
# Then the other jobs get their turn.
STEPS_A_TURN = 50
# How many steps the timeline shows, and how often it is drawn again.
TIMELINE_STEPS = 10


class _LeaseLost(Exception):
    pass


class Outbox:
    def __init__(self, ledger: Ledger, store: Store, settings: Settings, worker: str) -> None:
        self._ledger, self._store, self._settings, self._worker = ledger, store, settings, worker
        self._retry_at: dict[str, float] = {}

    def warm_up(self) -> None:
        importlib.import_module("rollq.workers.tracking.mlflow_run")
        with contextlib.suppress(Exception):  # `drain` will meet the same error, and report it.
            connect(self._settings)

    def drain(self, job_id: str, alone: bool = False) -> None:
        """Logs what is new. `alone` says that no other process is left to hold the lease."""
        if not alone and time.monotonic() < self._retry_at.get(job_id, 0):
            return
        if not self._ledger.change(job_id, _take_lease, self._worker, alone):
            return
        job_store = JobStore(self._store, job_id)
        with contextlib.suppress(_LeaseLost):
            # Only what the store has: a step that was lost with Redis would be logged twice.
            state = archive(self._ledger, job_store, job_id)
            try:
                self._log(
                    state, job_store, state.step if alone else state.tracking.step + STEPS_A_TURN
                )
                self._note(job_id, error=None, lease=None)
            except _LeaseLost:
                raise
            except Exception as error:
                logger.info("%s: MLflow is behind: %s", job_id, describe(error))
                self._retry_at[job_id] = time.monotonic() + RETRY_SECONDS
                self._note(job_id, error=type(error).__name__, lease=None)
            if state.tracking.changes != state.changes:
                archive(self._ledger, job_store, job_id)

    def log_usage(self, state: JobState, by_worker: ByWorker) -> None:
        """These are no part of the outbox: what MLflow does not take at once is dropped."""
        tracking = state.tracking
        if not (state.holder and tracking.run_id) or tracking.error:
            return
        if now := self._ledger.change(state.id, _take_sample):
            from rollq.workers.tracking.mlflow_run import log_usage

            with contextlib.suppress(Exception):
                log_usage(self._settings, state, by_worker, now)

    def _log(self, state: JobState, job_store: JobStore, up_to: int) -> None:
        # Importing MLflow takes seconds and memory, which only the worker that logs should pay.
        from rollq.workers.tracking.mlflow_run import MlflowRun

        run = MlflowRun(self._settings, state, job_store.read_job(state))
        self._note(state.id, run_id=run.run_id, experiment_id=run.experiment_id)
        for step in range(state.tracking.step + 1, min(up_to, state.published_step) + 1):
            record = job_store.read_record(state, step)
            run.log_step(record, job_store.read_rollouts(record))
            if step % TIMELINE_STEPS == 0:
                run.log_timeline(_spans_up_to(step, state, job_store))
            self._note(state.id, step=step)
        for evaluation in job_store.read_evaluations(state, after=state.tracking.evaluated_step):
            run.log_evaluation(evaluation, job_store.read_rollouts(evaluation))
            self._note(state.id, evaluated_step=evaluation.step)
        run.log_warnings(state.warnings)
        # A run must not look finished while points are still to come.
        if state.tracking.changes != state.changes and (state.is_active or up_to >= state.step):
            if not state.is_active and (
                spans := [*_spans_up_to(state.published_step, state, job_store), *state.spans]
            ):
                run.log_timeline(spans)
            if not state.is_active and state.kept_steps:
                run.log_card(model_card(job_store, state, state.published_step))
            if state.state == "succeeded":
                self._log_model(run, state, job_store)
            run.log_state(state)
            self._note(state.id, changes=state.changes)

    def _log_model(self, run: "MlflowRun", state: JobState, job_store: JobStore) -> None:
        renewing = Repeating(lambda: self._ledger.change(state.id, _renew, self._worker), 5)
        try:
            run.log_model(job_store, state)
        except Exception as error:
            # If MLflow is away this raises too, and all is tried again. Else it would never end.
            warning = (
                f"The model was not logged or registered: {describe(error)[:300]} "
                f"`rollq export {state.id} DIR` writes it."
            )
            run.log_warnings({"model_not_logged": warning})
            self._ledger.change(state.id, _warn, "model_not_logged", warning)
        finally:
            renewing.stop()

    def _note(self, job_id: str, **changes: object) -> None:
        def note(state: JobState, now: float) -> bool:
            if not _renew(state, now, self._worker):
                return False
            state.tracking = state.tracking.model_copy(update=changes)
            return True

        if not self._ledger.change(job_id, note):
            raise _LeaseLost


def _spans_up_to(last: int, state: JobState, job_store: JobStore) -> list[Span]:
    steps = range(max(state.first_step, last - TIMELINE_STEPS) + 1, last + 1)
    return [span for step in steps for span in job_store.read_archived(step).spans]


def _take_sample(state: JobState, now: float) -> float | None:
    """So that of several workers only one logs each sample."""
    if now - state.tracking.sampled_at < 0.9 * READING_SECONDS:
        return None
    state.tracking.sampled_at = now
    return now


def _warn(state: JobState, now: float, kind: str, text: str) -> None:
    state.warnings[kind] = text


def _renew(state: JobState, now: float, worker: str) -> bool:
    if not (lease := state.tracking.lease) or lease.worker != worker:
        return False
    lease.expires = now + LEASE_SECONDS
    return True


def _take_lease(state: JobState, now: float, worker: str, alone: bool) -> bool:
    lease = state.tracking.lease
    if state.is_logged or not (alone or is_free(lease, now) or (lease and lease.worker == worker)):
        return False
    state.tracking.lease = Lease(worker=worker, expires=now + LEASE_SECONDS)
    return True
