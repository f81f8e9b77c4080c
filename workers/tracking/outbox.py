"""Moves committed statistics to MLflow, in order, however long it was away."""

import contextlib
import importlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Concatenate

from rollq.schemas.errors import describe
from rollq.workers.background import Repeating
from rollq.workers.ledger.ledger import Arguments, Ledger
from rollq.workers.lifecycle.archive import archive
from rollq.workers.lifecycle.model_card import model_card
from rollq.workers.plan import tracking
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Span
from rollq.workers.settings import Settings
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from rollq.workers.tracking.mlflow_setup import connect
from rollq.workers.tracking.usage import READING_SECONDS, ByWorker

if TYPE_CHECKING:
    from rollq.workers.tracking.mlflow_run import MlflowRun

logger = logging.getLogger(__name__)

# After this many steps of one job, the other jobs get their turn.
STEPS_A_TURN = 50
# How many steps the timeline shows, and how often it is drawn again.
TIMELINE_STEPS = 10
MAX_ERROR_LENGTH = 300
# Times, as multiples of a unit's lease. The outbox's own lease is longer, as it is mostly renewed
# only between calls to MLflow.
OUTBOX_LEASES = 2
RENEW_LEASES = 0.5
RETRY_LEASES = 0.5


class _LeaseLost(Exception):
    """Another worker has taken over the logging of the job."""


class Outbox:
    """One worker's part in copying jobs to MLflow.

    The worker that has a job's lease logs what is new, and marks each piece in the ledger.
    """

    def __init__(self, ledger: Ledger, store: Store, settings: Settings, worker: str) -> None:
        self._ledger = ledger
        self._store = store
        self._settings = settings
        self._worker = worker
        self._lease_seconds = OUTBOX_LEASES * settings.lease_seconds
        self._renew_seconds = RENEW_LEASES * settings.lease_seconds
        self._retry_seconds = RETRY_LEASES * settings.lease_seconds
        # For each job whose logging failed, when to try again.
        self._retry_at: dict[str, float] = {}

    def warm_up(self) -> None:
        """Imports MLflow and connects to it, so that the first `drain` does not wait for that."""
        importlib.import_module("rollq.workers.tracking.mlflow_run")
        with contextlib.suppress(Exception):  # `drain` will meet the same error, and record it.
            connect(self._settings)

    def drain(self, job_id: str, *, alone: bool = False) -> None:
        """Logs what is new of a job, unless another worker is doing so.

        `alone` says that no other process is left. It then logs all there is, and waits for no
        lease and no retry.
        """
        if not alone and time.monotonic() < self._retry_at.get(job_id, 0):
            return
        has_lease = self._ledger.change(
            job_id, tracking.take_lease, self._worker, self._lease_seconds, force=alone
        )
        if not has_lease:
            return
        job_store = JobStore(self._store, job_id)
        with contextlib.suppress(_LeaseLost):
            # Only what the store has: a step that was lost with Redis would be logged twice.
            state = archive(self._ledger, job_store, job_id)
            up_to = state.step if alone else state.tracking.step + STEPS_A_TURN
            self._log_and_release(state, job_store, up_to)
            if state.tracking.changes != state.changes:
                archive(self._ledger, job_store, job_id)

    def log_usage(self, state: JobState, by_worker: ByWorker) -> None:
        """Logs the workers' readings as the job's system metrics, if it is this worker's turn.

        They are not kept for later: what MLflow does not take at once is dropped.
        """
        if not state.holder or not state.tracking.run_id or state.tracking.error:
            return
        now = self._ledger.change(state.id, tracking.take_usage_turn, READING_SECONDS)
        if now is None:
            return
        from rollq.workers.tracking.mlflow_run import log_usage

        with contextlib.suppress(Exception):
            log_usage(self._settings, state, by_worker, now)

    def _log_and_release(self, state: JobState, job_store: JobStore, up_to: int) -> None:
        """Logs up to a step and gives up the lease. If that fails, it is tried again later."""
        try:
            self._log(state, job_store, up_to)
            self._change(state.id, tracking.release_lease, error=None)
        except _LeaseLost:
            raise
        except Exception as error:
            logger.info("%s: MLflow is behind: %s", state.id, describe(error))
            self._retry_at[state.id] = time.monotonic() + self._retry_seconds
            self._change(state.id, tracking.release_lease, error=type(error).__name__)

    def _log(self, state: JobState, job_store: JobStore, up_to: int) -> None:
        """Logs the new steps up to that one, then the evaluations, the warnings and the state."""
        # Importing MLflow takes seconds and memory, which only the worker that logs should pay.
        from rollq.workers.tracking.mlflow_run import MlflowRun

        run = MlflowRun(self._settings, state, job_store.read_job(state))
        self._change(state.id, tracking.mark_run_started, run.experiment_id, run.run_id)
        last_step = min(up_to, state.published_step)
        for step in range(state.tracking.step + 1, last_step + 1):
            record = job_store.read_record(state, step)
            with self._keeping_lease(state.id):
                run.log_step(record, job_store)
            if step % TIMELINE_STEPS == 0:
                run.log_timeline(_spans_up_to(step, state, job_store))
            self._change(state.id, tracking.mark_step_logged, step)
        for evaluation in job_store.read_evaluations(state, after=state.tracking.evaluated_step):
            with self._keeping_lease(state.id):
                run.log_evaluation(evaluation, job_store)
            self._change(state.id, tracking.mark_evaluation_logged, evaluation.step)
        run.log_warnings(state.warnings)
        has_changed = state.tracking.changes != state.changes
        # A run must not look finished while points are still to come.
        would_end_early = not state.is_active and up_to < state.step
        if has_changed and not would_end_early:
            if not state.is_active:
                self._log_results(run, state, job_store)
            run.log_state(state)
            self._change(state.id, tracking.mark_state_logged, state.changes)

    def _log_results(self, run: "MlflowRun", state: JobState, job_store: JobStore) -> None:
        """Logs what a job leaves when it stops: its last timeline, its card and its model."""
        spans = [*_spans_up_to(state.published_step, state, job_store), *state.spans]
        if spans:
            run.log_timeline(spans)
        if state.kept_steps:
            run.log_card(model_card(job_store, state, state.published_step))
        if state.state == "succeeded":
            self._log_model(run, state, job_store)

    def _log_model(self, run: "MlflowRun", state: JobState, job_store: JobStore) -> None:
        """Logs the final model, or warns that it cannot."""
        try:
            with self._keeping_lease(state.id):
                run.log_model(job_store, state)
        except Exception as error:
            warning = (
                f"The model was not logged or registered: {describe(error)[:MAX_ERROR_LENGTH]} "
                f"`rollq export {state.id} DIR` writes it."
            )
            # If MLflow is away this raises too, and all is tried again. Any other error is only
            # warned of, as trying again would never end.
            run.log_warnings({"model_not_logged": warning})
            self._ledger.change(state.id, tracking.warn, "model_not_logged", warning)

    @contextlib.contextmanager
    def _keeping_lease(self, job_id: str) -> Iterator[None]:
        """Has a thread renew the lease during the block, as a large upload may outlast it."""
        renewing = Repeating(
            lambda: self._ledger.change(job_id, tracking.renew_lease, self._worker),
            self._renew_seconds,
        )
        try:
            yield
        finally:
            renewing.stop()

    def _change(
        self,
        job_id: str,
        transition: Callable[Concatenate[JobState, float, str, Arguments], bool],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> None:
        """Applies a transition that needs this worker's lease, and raises if that is lost."""
        if not self._ledger.change(job_id, transition, self._worker, *args, **kwargs):
            raise _LeaseLost


def _spans_up_to(last: int, state: JobState, job_store: JobStore) -> list[Span]:
    """Reads the spans of the steps that a timeline shows if it ends with the step `last`."""
    first = max(state.first_step, last - TIMELINE_STEPS) + 1
    return [span for step in range(first, last + 1) for span in job_store.read_archived(step).spans]
