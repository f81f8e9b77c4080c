"""What every worker does in the background, in place of a scheduler that could die."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping

from celery import Celery

from rollq.schemas.errors import RollqError, describe
from rollq.schemas.metrics import LOADING_STAGES
from rollq.workers.daemon.dispatcher import dispatch
from rollq.workers.execution.runner import Runner
from rollq.workers.ledger.ledger import UnknownJob
from rollq.workers.ledger.redis_ledger import OPEN, QUEUED, RedisLedger
from rollq.workers.lifecycle.archive import archive
from rollq.workers.plan import control, scheduling
from rollq.workers.plan.adverts import Advert
from rollq.workers.plan.leases import tick_seconds
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from rollq.workers.tracking.outbox import Outbox
from rollq.workers.tracking.usage import READING_SECONDS, Usage

logger = logging.getLogger(__name__)

# The queue is read this far, past jobs that no worker can run.
QUEUED_JOBS_SEEN = 100
# A job that changes its updater is queued for a moment, and its models should stay meanwhile.
KEEP_QUEUED_SECONDS = 30.0


class Chores:
    def __init__(
        self,
        ledger: RedisLedger,
        store: Store,
        app: Celery,
        runner: Runner,
        advert: Advert,
        outbox: Outbox,
    ) -> None:
        self._ledger, self._store, self._app = ledger, store, app
        self._runner, self._advert, self._outbox = runner, advert, outbox
        self._tick = tick_seconds(runner.lease_seconds)
        self._wanted_until: dict[str, float] = {}
        self._usage, self._usage_due = Usage(), 0.0
        self._open_jobs: list[JobState] = []
        self.takes_jobs = "update" in advert.stages
        # By what it has seen, so that a time in which it could not look never counts as idle.
        self.idle_seconds, self._idle_since = 0.0, math.inf

    def plan(self) -> None:
        jobs = self._open_jobs = self._ledger.jobs(OPEN)
        queued = self._ledger.jobs(QUEUED, QUEUED_JOBS_SEEN if self.takes_jobs else 1)
        has_work = queued or any(
            job.is_active or job.holder or not job.tracking.error for job in jobs
        )
        self._idle_since = math.inf if has_work else min(self._idle_since, time.monotonic())
        self.idle_seconds = max(0.0, time.monotonic() - self._idle_since)
        if jobs and self._ledger.take_turn("dispatch", 0.9 * self._tick):
            _for_each(jobs, lambda job: dispatch(self._ledger, self._app, job.id, self._tick))
        self._free_memory({job.id: job for job in jobs})
        if self.takes_jobs:
            self._take_or_yield(list({job.id: job for job in [*queued, *jobs]}.values()))

    def archive(self) -> None:
        with contextlib.suppress(UnknownJob):
            job_id = self._runner.held_job
            if job_id and (state := self._ledger.read(job_id)).archived_step < state.published_step:
                archive(self._ledger, JobStore(self._store, job_id), job_id)

    def prefetch(self) -> None:
        """Has the latest version on this disk by the time that a unit needs it."""
        if set(self._advert.stages) & set(LOADING_STAGES):
            for state in self._open_jobs:
                if state.holder and (work := self._runner.jobs.get(state.id)):
                    # The unit will meet the same error, and report it.
                    with contextlib.suppress(RollqError, OSError):
                        work.versions.prefetch(state)

    def log(self) -> None:
        jobs, now = self._open_jobs, time.monotonic()
        if any(not job.is_logged for job in jobs) or (jobs and now >= self._usage_due):
            self._usage_due = now + READING_SECONDS
            workers = self._ledger.live_workers()
            _for_each(jobs, lambda job: self._log(job, workers))

    def measure(self) -> None:
        self._advert.usage = self._usage.read()

    def _log(self, job: JobState, workers: list[Advert]) -> None:
        # Drawing histograms would hold up a model, so a worker without one does it if there is any.
        able = [worker for worker in workers if not worker.runs_policy] or workers
        # Only the first, which spares the others MLflow's memory, unless that one cannot reach it.
        if self._advert.worker in [w.worker for w in (able if job.tracking.error else able[:1])]:
            if not job.is_logged:
                self._outbox.drain(job.id)
            usage = {w.worker: w.usage for w in workers if job.id in (w.held_job, *w.loaded_jobs)}
            self._outbox.log_usage(job, usage)

    def _take_or_yield(self, jobs: list[JobState]) -> None:
        runner, workers, now = self._runner, self._ledger.live_workers(), self._ledger.now()
        if job_id := runner.held_job:
            if other := scheduling.must_yield(runner.worker, jobs, workers, now):
                cause = f"{other.id} has a higher priority"
                self._ledger.change(job_id, control.yield_optimiser, runner.worker, cause)
            return

        def take(job: JobState) -> None:
            if not runner.held_job and runner.take(job.id, scheduling.default_engine_of(workers)):
                dispatch(self._ledger, self._app, job.id, self._tick)

        # Also one that the ledger says it holds: the reply to taking it may have been lost.
        own = [job for job in jobs if control.holds_optimiser(job, runner.worker)]
        _for_each([*own, *scheduling.startable(jobs, workers, now)], take)

    def _free_memory(self, known: Mapping[str, JobState]) -> None:
        runner, now = self._runner, time.monotonic()
        for job_id in runner.jobs.ids:
            try:
                state: JobState | None = known.get(job_id) or self._ledger.read(job_id)
            except UnknownJob:
                state = None
            if state and state.holder:
                self._wanted_until[job_id] = now + KEEP_QUEUED_SECONDS
            elif not (state and state.is_active and job_id in self._wanted_until):
                self._wanted_until[job_id] = 0.0
        if runner.busy.acquire(blocking=False):
            try:
                self.tidy()
            finally:
                runner.busy.release()

    def tidy(self) -> None:
        """Lets go of what is no longer needed. The caller holds the runner's lock."""
        runner, now = self._runner, time.monotonic()
        unwanted = {job_id for job_id, until in list(self._wanted_until.items()) if until < now}
        runner.jobs.free(lambda job_id: job_id in unwanted and job_id != runner.held_job)
        for job_id in unwanted:
            self._wanted_until.pop(job_id, None)
        for job_id in runner.jobs.ids:
            if job_id != runner.held_job and (work := runner.jobs.get(job_id)):
                work.drop_training_state()


def _for_each(jobs: Iterable[JobState], chore: Callable[[JobState], object]) -> None:
    """One job's trouble must not stop the others."""
    for job in jobs:
        try:
            chore(job)
        except UnknownJob:
            pass
        except Exception as error:
            logger.warning("%s: %s", job.id, describe(error))
