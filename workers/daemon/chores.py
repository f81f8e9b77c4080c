"""What every worker does in the background, in place of a scheduler that could die."""

import contextlib
import heapq
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable

from rollq.schemas.errors import RollqError, describe
from rollq.schemas.metrics import LOADING_STAGES
from rollq.workers.execution.runner import Runner
from rollq.workers.ledger.ledger import UnknownJob
from rollq.workers.ledger.redis_keys import OPEN, QUEUED
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.lifecycle.archive import archive, reconcile
from rollq.workers.lifecycle.chain import look_at_source
from rollq.workers.plan import claiming, control, scheduling
from rollq.workers.plan.adverts import Advert, Member
from rollq.workers.plan.leases import tick_seconds
from rollq.workers.plan.listings import Listing
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from rollq.workers.tracking.outbox import Outbox
from rollq.workers.tracking.usage import READING_SECONDS, Usage

logger = logging.getLogger(__name__)

# A job that changes its updater is queued for a moment, and its models should stay meanwhile.
KEEP_QUEUED_SECONDS = 30.0
# One worker in the pool dispatches in each turn. It is under a tick, so that no tick is missed.
DISPATCH_TURN_TICKS = 0.9
# The whole queue is read once in so many of those turns.
SOURCE_TURNS = 3
# While MLflow cannot be reached, one more worker tries for this long, and then the next.
LOGGING_TRY_SECONDS = 15


class Chores:
    """A worker's chores, each of which but `tidy` is repeated by a thread of its own."""

    def __init__(
        self,
        ledger: RedisLedger,
        store: Store,
        runner: Runner,
        advert: Advert,
        outbox: Outbox,
    ) -> None:
        self._ledger = ledger
        self._store = store
        self._runner = runner
        self._advert = advert
        self._outbox = outbox
        self._turn_seconds = DISPATCH_TURN_TICKS * tick_seconds(runner.lease_seconds)
        # For each loaded job, the time after which it is to be unloaded.
        self._wanted_until: dict[str, float] = {}
        # For each loaded job, the step whose version was last fetched ahead.
        self._prefetched: dict[str, int] = {}
        # The held job, and the furthest that it was seen to be.
        self._furthest: tuple[str, tuple[int, ...]] = ("", ())
        self._usage = Usage()
        self._usage_due = 0.0
        # As `plan` last read them, which spares the other chores a read of their own.
        self._open_jobs: list[Listing] = []
        self.takes_jobs = "update" in advert.stages
        # It grows only when `plan` looks, so a time in which it could not never counts as idle.
        self.idle_seconds = 0.0
        self._idle_since = math.inf

    def plan(self) -> None:
        """Reads the jobs, dispatches their units, frees memory, and takes or yields a job."""
        board = self._ledger.board
        open_jobs = list(board.listings(OPEN))
        self._open_jobs = open_jobs
        self._count_idle_time(open_jobs)
        if board.take_turn("dispatch", self._turn_seconds):
            self._ledger.roster.withdraw_lapsed()
            _for_each([job for job in open_jobs if job.holder], self._dispatch)
        self._note_wanted_jobs(open_jobs)
        self._tidy_unless_busy()
        if self.takes_jobs:
            self._take_or_yield(open_jobs)

    def look_at_sources(self) -> None:
        """Tells each job that waits for another's model how far that is. Workers take turns."""
        board = self._ledger.board
        if board.has_jobs(QUEUED) and board.take_turn("sources", SOURCE_TURNS * self._turn_seconds):
            waiting = [job for job in board.listings(QUEUED) if job.awaits_source]
            _for_each(waiting, lambda job: look_at_source(self._ledger, self._store, job.id))

    def archive(self) -> None:
        """Copies the held job's new steps to the store, or from it if the ledger has gone back."""
        job = next((job for job in self._open_jobs if job.id == self._runner.held_job), None)
        if job is None:
            return
        job_store = JobStore(self._store, job.id)
        furthest_job, furthest = self._furthest
        with contextlib.suppress(UnknownJob):
            if not job.is_archived:
                archive(self._ledger, job_store, job.id)
            elif furthest_job == job.id and job.progress < furthest:
                reconcile(self._ledger, job_store, job.id)
        self._furthest = job.id, job.progress

    def prefetch(self) -> None:
        """Fetches the latest version of each loaded job, so it is here when a unit needs it."""
        if not any(stage in LOADING_STAGES for stage in self._advert.stages):
            return
        for job in self._open_jobs:
            loaded = self._runner.jobs.get(job.id)
            if loaded and job.holder and self._prefetched.get(job.id) != job.published_step:
                # The unit will meet the same error, and record it.
                with contextlib.suppress(RollqError, OSError, UnknownJob):
                    state = self._ledger.read(job.id)
                    if self._loads_versions_of(state):
                        loaded.versions.prefetch(state)
                self._prefetched[job.id] = job.published_step

    def log(self) -> None:
        """Sends MLflow what the jobs have committed, and the workers' system metrics."""
        jobs = self._open_jobs
        now = time.monotonic()
        is_usage_due = bool(jobs) and now >= self._usage_due
        if not is_usage_due and all(job.is_logged for job in jobs):
            return
        workers = self._ledger.roster.members()
        own = [job for job in jobs if self._advert.worker in _who_logs(job, workers)]
        _for_each([job for job in own if not job.is_logged], lambda j: self._outbox.drain(j.id))
        if is_usage_due:
            self._usage_due = now + READING_SECONDS
            adverts = self._ledger.live_workers() if own else []
            _for_each(own, lambda job: self._log_usage(job, adverts))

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
            self._prefetched.pop(job_id, None)
        for job_id in runner.jobs.ids:
            loaded = runner.jobs.get(job_id)
            if loaded and job_id != runner.held_job:
                loaded.optimiser.drop_training_state()

    def _loads_versions_of(self, state: JobState) -> bool:
        """Tells whether this worker serves a stage that reads the job's versions from the store."""
        reading = [stage for stage in state.loading_stages if state.served_as(stage) == stage]
        return any(stage in self._advert.stages for stage in reading)

    def _dispatch(self, job: Listing) -> None:
        self._ledger.change(job.id, claiming.notice_lapses)
        self._runner.peers.wake(job.id)

    def _count_idle_time(self, open_jobs: list[Listing]) -> None:
        # A job that only waits for MLflow to come back is no reason to stay.
        has_work = any(
            job.is_active or job.holder or not job.is_logging_held_up for job in open_jobs
        ) or self._ledger.board.has_jobs(QUEUED)
        now = time.monotonic()
        self._idle_since = math.inf if has_work else min(self._idle_since, now)
        self.idle_seconds = max(0.0, now - self._idle_since)

    def _log_usage(self, job: Listing, adverts: list[Advert]) -> None:
        usage_by_worker = {
            advert.worker: advert.usage
            for advert in adverts
            if job.id == advert.held_job or job.id in advert.loaded_jobs
        }
        self._outbox.log_usage(self._ledger.read(job.id), usage_by_worker)

    def _take_or_yield(self, open_jobs: list[Listing]) -> None:
        """Takes the best job that wants a holder, or yields the held one to a better."""
        workers = self._ledger.roster.members()
        held_job = self._runner.held_job
        if held_job is None:
            self._take_a_job(open_jobs, workers)
            return
        for held in open_jobs:
            if held.id == held_job:
                self._yield_to_a_better(held, open_jobs, workers)

    def _take_a_job(self, open_jobs: list[Listing], workers: list[Member]) -> None:
        runner = self._runner

        def take(job: Listing) -> None:
            if runner.take(job.id, scheduling.default_engine_of(workers)):
                runner.peers.wake(job.id)

        # Also one that the ledger says it holds: the reply to taking it may have been lost.
        own = [job for job in open_jobs if job.holder == runner.worker]
        orphans = [job for job in open_jobs if job.wants_holder and job.holder]
        in_line = heapq.merge(orphans, self._ledger.board.listings(QUEUED), key=scheduling.rank)
        for job in itertools.chain(own, in_line):
            can_run = not job.awaits_source and not scheduling.unserved(job, workers)
            is_well = scheduling.may_hold(self._advert, job)
            if job in own or (can_run and is_well and runner.standing.may_run(job.id, "update")):
                _for_each([job], take)
            if runner.held_job:
                return

    def _yield_to_a_better(
        self, held: Listing, open_jobs: list[Listing], workers: list[Member]
    ) -> None:
        worker = self._runner.worker
        queued = self._ledger.board.listings(QUEUED)
        more_urgent = itertools.takewhile(lambda job: job.priority > held.priority, queued)
        # A job may be in both lists.
        jobs = {job.id: job for job in [*more_urgent, *open_jobs]}
        better = scheduling.must_yield(worker, list(jobs.values()), workers)
        if better:
            cause = f"{better.id} has a higher priority"
            self._ledger.change(held.id, control.yield_optimiser, worker, cause)

    def _note_wanted_jobs(self, open_jobs: list[Listing]) -> None:
        """Decides for how much longer each loaded job is to stay loaded."""
        known = {job.id: job for job in open_jobs}
        now = time.monotonic()
        for job_id in self._runner.jobs.ids:
            job = known.get(job_id) or self._ledger.board.listing(job_id)
            is_between_holders = job and job.is_active and job_id in self._wanted_until
            if job and job.holder:
                self._wanted_until[job_id] = now + KEEP_QUEUED_SECONDS
            elif not is_between_holders:
                self._wanted_until[job_id] = 0.0

    def _tidy_unless_busy(self) -> None:
        if self._runner.busy.acquire(blocking=False):
            try:
                self.tidy()
            finally:
                self._runner.busy.release()


def _who_logs(job: Listing, workers: list[Member]) -> list[str]:
    """Returns the names of the workers that are to log the job to MLflow."""
    # Logging would delay a model, so a worker without one does it if there is any.
    able = [member for member in workers if not member.runs_policy] or workers
    # Only the first, which spares the others MLflow's memory, unless that one cannot reach it.
    chosen = able[:1]
    if able and job.has_logging_error:
        chosen.append(able[int(time.time() / LOGGING_TRY_SECONDS) % len(able)])
    return [member.worker for member in chosen]


def _for_each(jobs: Iterable[Listing], chore: Callable[[Listing], object]) -> None:
    """Does a chore for each job, so that one job's trouble does not stop the others."""
    for job in jobs:
        try:
            chore(job)
        except UnknownJob:
            pass
        except Exception as error:
            logger.warning("%s: %s", job.id, describe(error))
