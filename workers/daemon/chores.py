"""What every worker does in the background, in place of a scheduler that could die."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable

from rollq.schemas.errors import RollqError, describe
from rollq.schemas.metrics import LOADING_STAGES
from rollq.workers.daemon.dispatcher import Dispatcher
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
# One worker in the pool dispatches in each turn. It is under a tick, so that no tick is missed.
DISPATCH_TURN_TICKS = 0.9


class Chores:
    """A worker's chores, each of which but `tidy` is repeated by a thread of its own."""

    def __init__(
        self,
        ledger: RedisLedger,
        store: Store,
        dispatcher: Dispatcher,
        runner: Runner,
        advert: Advert,
        outbox: Outbox,
    ) -> None:
        self._ledger = ledger
        self._store = store
        self._dispatcher = dispatcher
        self._runner = runner
        self._advert = advert
        self._outbox = outbox
        self._turn_seconds = DISPATCH_TURN_TICKS * tick_seconds(runner.lease_seconds)
        # For each loaded job, the time after which it is to be unloaded.
        self._wanted_until: dict[str, float] = {}
        self._usage = Usage()
        self._usage_due = 0.0
        # As `plan` last read them, which spares the other chores a read of their own.
        self._open_jobs: list[JobState] = []
        self.takes_jobs = "update" in advert.stages
        # It grows only when `plan` looks, so a time in which it could not never counts as idle.
        self.idle_seconds = 0.0
        self._idle_since = math.inf

    def plan(self) -> None:
        """Reads the jobs, dispatches their units, frees memory, and takes or yields a job."""
        open_jobs = self._ledger.jobs(OPEN)
        self._open_jobs = open_jobs
        queued_jobs = self._ledger.jobs(QUEUED, QUEUED_JOBS_SEEN if self.takes_jobs else 1)
        self._count_idle_time(open_jobs, queued_jobs)
        if open_jobs and self._ledger.take_turn("dispatch", self._turn_seconds):
            _for_each(open_jobs, lambda job: self._dispatcher.dispatch(job.id))
        self._note_wanted_jobs(open_jobs)
        self._tidy_unless_busy()
        if self.takes_jobs:
            # A job may be in both lists.
            jobs_by_id = {job.id: job for job in [*queued_jobs, *open_jobs]}
            self._take_or_yield(list(jobs_by_id.values()))

    def archive(self) -> None:
        """Copies the newly published steps of the held job to the store."""
        job_id = self._runner.held_job
        if not job_id:
            return
        with contextlib.suppress(UnknownJob):
            state = self._ledger.read(job_id)
            if state.archived_step < state.published_step:
                archive(self._ledger, JobStore(self._store, job_id), job_id)

    def prefetch(self) -> None:
        """Fetches the latest version of each loaded job, so it is here when a unit needs it."""
        if not any(stage in LOADING_STAGES for stage in self._advert.stages):
            return
        for state in self._open_jobs:
            work = self._runner.jobs.get(state.id)
            if work and state.holder:
                # The unit will meet the same error, and record it.
                with contextlib.suppress(RollqError, OSError):
                    work.versions.prefetch(state)

    def log(self) -> None:
        """Sends MLflow what the jobs have committed, and the workers' system metrics."""
        jobs = self._open_jobs
        now = time.monotonic()
        is_behind = any(not job.is_logged for job in jobs)
        if is_behind or (jobs and now >= self._usage_due):
            self._usage_due = now + READING_SECONDS
            workers = self._ledger.live_workers()
            _for_each(jobs, lambda job: self._log(job, workers))

    def measure(self) -> None:
        """Puts a reading of this worker's system metrics in its advert."""
        self._advert.usage = self._usage.read()

    def tidy(self) -> None:
        """Frees the models and optimisers that are not needed. The caller has the runner's lock."""
        runner = self._runner
        now = time.monotonic()
        # From a copy, as another thread may be writing to it.
        unwanted = {job_id for job_id, until in list(self._wanted_until.items()) if until < now}
        runner.jobs.free(lambda job_id: job_id in unwanted and job_id != runner.held_job)
        for job_id in unwanted:
            self._wanted_until.pop(job_id, None)
        for job_id in runner.jobs.ids:
            work = runner.jobs.get(job_id)
            if work and job_id != runner.held_job:
                work.drop_training_state()

    def _count_idle_time(self, open_jobs: list[JobState], queued_jobs: list[JobState]) -> None:
        # A job that only waits for MLflow to come back is no reason to stay.
        has_work = bool(queued_jobs) or any(
            job.is_active or job.holder or not job.tracking.error for job in open_jobs
        )
        now = time.monotonic()
        self._idle_since = math.inf if has_work else min(self._idle_since, now)
        self.idle_seconds = max(0.0, now - self._idle_since)

    def _log(self, job: JobState, workers: list[Advert]) -> None:
        if self._advert.worker not in _who_logs(job, workers):
            return
        if not job.is_logged:
            self._outbox.drain(job.id)
        usage_by_worker = {
            advert.worker: advert.usage
            for advert in workers
            if job.id == advert.held_job or job.id in advert.loaded_jobs
        }
        self._outbox.log_usage(job, usage_by_worker)

    def _take_or_yield(self, jobs: list[JobState]) -> None:
        """Takes the best job that wants a holder, or yields the held one to a better."""
        runner = self._runner
        workers = self._ledger.live_workers()
        now = self._ledger.now()
        held_job = runner.held_job
        if held_job:
            better = scheduling.must_yield(runner.worker, jobs, workers, now)
            if better:
                cause = f"{better.id} has a higher priority"
                self._ledger.change(held_job, control.yield_optimiser, runner.worker, cause)
            return

        def take(job: JobState) -> None:
            if not runner.held_job and runner.take(job.id, scheduling.default_engine_of(workers)):
                self._dispatcher.dispatch(job.id)

        # Also one that the ledger says it holds: the reply to taking it may have been lost.
        own = [job for job in jobs if control.holds_optimiser(job, runner.worker)]
        _for_each([*own, *scheduling.startable(jobs, workers, now)], take)

    def _note_wanted_jobs(self, open_jobs: list[JobState]) -> None:
        """Decides for how much longer each loaded job is to stay loaded."""
        known = {job.id: job for job in open_jobs}
        now = time.monotonic()
        for job_id in self._runner.jobs.ids:
            try:
                state = known.get(job_id) or self._ledger.read(job_id)
            except UnknownJob:
                self._wanted_until[job_id] = 0.0
                continue
            is_between_holders = state.is_active and job_id in self._wanted_until
            if state.holder:
                self._wanted_until[job_id] = now + KEEP_QUEUED_SECONDS
            elif not is_between_holders:
                self._wanted_until[job_id] = 0.0

    def _tidy_unless_busy(self) -> None:
        if self._runner.busy.acquire(blocking=False):
            try:
                self.tidy()
            finally:
                self._runner.busy.release()


def _who_logs(job: JobState, workers: list[Advert]) -> list[str]:
    """Returns the names of the workers that are to log the job to MLflow."""
    # Drawing histograms would delay a model, so a worker without one does it if there is any.
    able = [advert for advert in workers if not advert.runs_policy] or workers
    # Only the first, which spares the others MLflow's memory, unless that one cannot reach it.
    chosen = able if job.tracking.error else able[:1]
    return [advert.worker for advert in chosen]


def _for_each(jobs: Iterable[JobState], chore: Callable[[JobState], object]) -> None:
    """Does a chore for each job, so that one job's trouble does not stop the others."""
    for job in jobs:
        try:
            chore(job)
        except UnknownJob:
            pass
        except Exception as error:
            logger.warning("%s: %s", job.id, describe(error))
