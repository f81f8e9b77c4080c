"""Moves what jobs have committed to MLflow and to their webhooks, however long those were away."""

import contextlib
import importlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection

from rollq.schemas.errors import RollqError, describe
from rollq.workers.ledger.ledger import Ledger, UnknownJob
from rollq.workers.plan.leases import tick_seconds
from rollq.workers.plan.outbox import turns
from rollq.workers.plan.outbox.tracking import Lane, lanes_with_work
from rollq.workers.plan.state import JobState
from rollq.workers.settings import Settings
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from rollq.workers.tracking.lanes import log_points, send_notices, upload_artifacts
from rollq.workers.tracking.mlflow_setup import connect
from rollq.workers.tracking.turn import LeaseLost, Turn
from rollq.workers.tracking.usage import READING_SECONDS, ByWorker

logger = logging.getLogger(__name__)

WORK: dict[Lane, Callable[[Turn], None]] = {
    "points": log_points,
    "uploads": upload_artifacts,
    "notices": send_notices,
}
# How many jobs a process serves at once. Two that created the same experiment would collide.
JOBS_AT_ONCE: dict[Lane, int] = {"points": 1, "uploads": 4, "notices": 8}
# With waits that double from a tick, ten tries take eight minutes.
TRIES = 10
# While somebody waits at a terminal.
HURRIED_TRIES = 3
# How long a process leaves a lane to others after its turn failed, as a multiple of a lease.
REST_LEASES = 0.5
POLL_SECONDS = 0.05


class Outbox:
    """One process's part in emptying the jobs' outboxes.

    Each turn at a lane runs in a thread of its own, so that no server that hangs delays the rest.
    """

    def __init__(
        self,
        ledger: Ledger,
        store: Store,
        settings: Settings,
        worker: str,
        lanes: Collection[Lane] = tuple(WORK),
    ) -> None:
        self._ledger = ledger
        self._store = store
        self._settings = settings
        self._worker = worker
        self._lanes = lanes
        self._tick = tick_seconds(settings.lease_seconds)
        self._patience = turns.Patience(TRIES, self._tick)
        self._rest_seconds = REST_LEASES * settings.lease_seconds
        self._closing = threading.Event()
        self._slots = {lane: threading.Semaphore(jobs) for lane, jobs in JOBS_AT_ONCE.items()}
        # These three are by job and lane, and the lock guards them.
        self._lock = threading.Lock()
        self._threads: dict[tuple[str, Lane], threading.Thread] = {}
        self._failed_at: dict[tuple[str, Lane], float] = {}
        self._failures: Counter[tuple[str, Lane]] = Counter()

    def warm_up(self) -> None:
        """Imports MLflow and connects to it, so that the first `drain` does not wait for that."""
        importlib.import_module("rollq.workers.tracking.mlflow_artifacts")
        with contextlib.suppress(Exception):  # `drain` will meet the same error, and record it.
            connect(self._settings)

    def drain(self, job_id: str) -> None:
        """Starts a turn at each of the job's lanes that has work, and returns at once."""
        for lane in self._lanes_with_work(job_id):
            self._start(job_id, lane)

    def finish(self, job_id: str, on_wait: Callable[[], None] = lambda: None) -> None:
        """Empties a stopped job's outbox as far as a few quick tries can, and then closes this."""
        self._patience = turns.Patience(HURRIED_TRIES, self._tick / 2)
        self._rest_seconds = self._tick / 2
        with self._lock:
            self._failures.clear()
        try:
            self._ledger.change(job_id, turns.end_waits)
            while lanes := self._lanes_with_hope(job_id):
                for lane in lanes:
                    self._start(job_id, lane)
                on_wait()
                time.sleep(POLL_SECONDS)
        except BaseException:
            self.close(wait_seconds=self._tick)
            raise
        self.close()

    def close(self, wait_seconds: float | None = None) -> None:
        """Starts no further turn, and waits for those under way, by default for ever."""
        with self._lock:
            self._closing.set()
            threads = list(self._threads.values())
        for thread in threads:
            thread.join(wait_seconds / len(threads) if wait_seconds else None)

    def log_usage(self, state: JobState, by_worker: ByWorker) -> None:
        """Logs the workers' readings as the job's system metrics, if it is this worker's turn.

        They are not kept for later: what MLflow does not take at once is dropped.
        """
        if not state.holder or not state.tracking.run_id or state.tracking.error:
            return
        now = self._ledger.change(state.id, turns.take_usage_turn, READING_SECONDS)
        if now is None:
            return
        from rollq.workers.tracking.mlflow_run import log_usage

        with contextlib.suppress(Exception):
            log_usage(self._settings, state, by_worker, now)

    def _lanes_with_hope(self, job_id: str) -> list[Lane]:
        """Returns the lanes that have work, without those whose turns keep failing."""
        with self._lock:
            hopeless = {lane for lane in WORK if self._failures[job_id, lane] >= HURRIED_TRIES}
        if "points" in hopeless:
            hopeless.add("uploads")
        return [lane for lane in self._lanes_with_work(job_id) if lane not in hopeless]

    def _lanes_with_work(self, job_id: str) -> list[Lane]:
        return [lane for lane in lanes_with_work(self._ledger.read(job_id)) if lane in self._lanes]

    def _start(self, job_id: str, lane: Lane) -> None:
        """Starts a thread for a turn, unless the lane has one or has just failed here."""
        key = job_id, lane
        with self._lock:
            failed_at = self._failed_at.get(key)
            is_resting = failed_at and time.monotonic() < failed_at + self._rest_seconds
            if self._closing.is_set() or is_resting or key in self._threads:
                return
            thread = threading.Thread(target=self._run, args=key, daemon=True)
            thread.start()
            self._threads[key] = thread

    def _run(self, job_id: str, lane: Lane) -> None:
        """Takes a turn, notes whether it failed, and starts on any work that it has left."""
        key = job_id, lane
        has_worked = has_failed = False
        try:
            with self._slots[lane]:
                has_worked = self._take_turn(job_id, lane)
        except (LeaseLost, UnknownJob):
            pass
        except Exception as error:
            logger.info("%s: its %s are behind: %s", job_id, lane, describe(error))
            has_failed = True
        with self._lock:
            del self._threads[key]
            if has_failed:
                self._failed_at[key] = time.monotonic()
                self._failures[key] += 1
            elif has_worked:
                self._failed_at.pop(key, None)
                del self._failures[key]
        if has_worked:
            with contextlib.suppress(RollqError, UnknownJob):
                self.drain(job_id)

    def _take_turn(self, job_id: str, lane: Lane) -> bool:
        """Does a lane's work, and returns False if none is due or another process is at it."""
        turn = Turn(
            self._ledger,
            JobStore(self._store, job_id),
            self._settings,
            lane,
            self._worker,
            self._patience,
            self._closing,
        )
        if self._closing.is_set() or not turn.begin():
            return False
        with turn.keeping_lease():
            WORK[lane](turn)
            # A job that has stopped has no holder to do this. It is done under the lease, for
            # which `rollq rm` waits, or it could write to a job that was just removed.
            if not turn.read().holder:
                turn.archive()
        return True
