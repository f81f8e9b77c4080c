"""`rollq up`: a queue on this machine, which is there again with its jobs at the next start."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator

from filelock import FileLock, Timeout

from rollq.api.census import Census
from rollq.local.console import say
from rollq.local.placement import place_workers
from rollq.local.stack import Stack, find_redis_server, unwritable_home
from rollq.pipeline.preflight.gpu_findings import refuse_unusable_gpus
from rollq.pipeline.system.gpus import visible_gpus
from rollq.schemas.errors import InputError, RollqError
from rollq.workers.ledger.ledger import UnknownJob
from rollq.workers.ledger.redis_keys import ALL
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.lifecycle.archive import reconcile
from rollq.workers.settings import LOCAL_REDIS_URL_FILE, Settings
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from rollq.workers.tracking.links import experiments_link, run_link, runs_link
from rollq.workers.tracking.mlflow_setup import server_name

# Deaths that are further apart than this are not those of a process that cannot start.
HEALTHY_SECONDS = 120
POLL_SECONDS = 0.5


class JobNews:
    """Tells of each job that starts, ends or pauses from now on."""

    def __init__(self, ledger: RedisLedger, charts_url: str | None) -> None:
        self._ledger = ledger
        self._charts_url = charts_url
        self._census = Census(ledger)
        self._known = self._census.read()
        # The jobs whose link has been printed, or that had stopped before.
        self._linked = {job_id for job_id, job in self._known.items() if not job.is_active}

    def tell(self) -> None:
        """Prints a line for each job that has got its run or has stopped since the last call."""
        latest = self._census.read()
        for job_id, job in latest.items():
            has_stopped = not job.is_active and job != self._known.get(job_id)
            if has_stopped or job.state == "running":
                self._link_once(job_id)
            if has_stopped:
                text = f"{job_id} {job.state} at step {job.step} of {job.steps}. {job.error or ''}"
                say(text.strip(), "green" if job.state == "succeeded" else "yellow")
        self._known = latest

    def _link_once(self, job_id: str) -> None:
        if job_id in self._linked or not self._charts_url:
            return
        with contextlib.suppress(UnknownJob):
            tracking = self._ledger.read(job_id).tracking
            if tracking.experiment_id and tracking.run_id:
                link = run_link(self._charts_url, tracking.experiment_id, tracking.run_id)
                say(f"charts of {job_id}: {link}")
                self._linked.add(job_id)


def serve_queue(ui: bool, threads: int | None, gpus_per_sampler: int = 1) -> None:
    """Runs Redis, workers and the MLflow UI until Ctrl-C."""
    settings = Settings.from_environment()
    redis_server = find_redis_server()
    if os.environ.get("ROLLQ_REDIS_URL"):
        raise InputError(
            "ROLLQ_REDIS_URL is set, so jobs would go there and not to this queue. Unset it, or "
            "join that Redis with `rollq worker start`."
        )
    if not redis_server:
        raise InputError("no redis-server or valkey-server is on PATH. Install one of them.")
    refuse_unusable_gpus()
    url_file = settings.home / LOCAL_REDIS_URL_FILE
    with _only_queue(settings), Stack(settings) as stack, contextlib.ExitStack() as cleanup:
        url = stack.start_redis(redis_server, logs="up", data=url_file.parent)
        url_file.write_text(url, encoding="utf-8")
        cleanup.callback(url_file.unlink, missing_ok=True)
        _catch_up(url, Store(settings.store_url))
        places = place_workers([gpu.name for gpu in visible_gpus()], gpus_per_sampler)
        serves_ui = ui and not settings.tracking_uri
        charts_url = stack.start_ui() if serves_ui else settings.tracking_page
        ledger = RedisLedger(url)
        news = JobNews(ledger, charts_url)
        stack.start_workers(url, places, threads, logs="up")
        say("The queue is up. In another terminal: rollq submit JOB. Ctrl-C stops it.", "bold")
        say(f"logs: {settings.home / 'logs' / 'up'}")
        if charts_url:
            say(f"charts: {_first_link(settings, ledger, charts_url)}")
        try:
            _supervise(stack, news)
        except KeyboardInterrupt:
            # Closing the terminal now must not skip the checkpoint.
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            say("Writing a checkpoint, if a job is running. Ctrl-C again skips it.")
            with contextlib.suppress(KeyboardInterrupt):
                stack.stop_workers(gracefully=True)


def _first_link(settings: Settings, ledger: RedisLedger, charts_url: str) -> str:
    """Links to the runs of the latest job's experiment, where the next are likely to appear too."""
    for state in sorted(ledger.jobs(ALL), key=lambda state: -state.submitted_at):
        tracking = state.tracking
        if tracking.experiment_id and tracking.server == server_name(settings):
            return runs_link(charts_url, [tracking.experiment_id])
    return experiments_link(charts_url.rstrip("/"))


@contextlib.contextmanager
def _only_queue(settings: Settings) -> Iterator[None]:
    """Makes the private folder of the queue's Redis, and locks out any other `rollq up`."""
    folder = (settings.home / LOCAL_REDIS_URL_FILE).parent
    with contextlib.ExitStack() as cleanup:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            cleanup.enter_context(FileLock(folder / "lock", timeout=0))
        except Timeout:
            raise InputError(f"`rollq up` is already running for {settings.home}.") from None
        except OSError as error:
            raise unwritable_home(error) from None
        yield


def _catch_up(url: str, store: Store) -> None:
    """Tells the ledger of the jobs that were resumed or removed while the queue was down."""
    ledger = RedisLedger(url, keep_waiting=lambda: True)
    for state in ledger.jobs(ALL):
        with contextlib.suppress(RollqError, UnknownJob):
            job_store = JobStore(store, state.id)
            if job_store.exists():
                reconcile(ledger, job_store, state.id)
            elif not state.is_active:
                ledger.delete(state.id)


def _supervise(stack: Stack, news: JobNews) -> None:
    """Restarts the processes that die, unless one dies too often, and tells of jobs that stop."""
    counting_since = time.monotonic()
    while True:
        if time.monotonic() - counting_since > HEALTHY_SECONDS:
            counting_since = time.monotonic()
            stack.forget_deaths()
        stack.restart_dead()
        # If Redis has died, the next round starts it again.
        with contextlib.suppress(RollqError):
            news.tell()
        time.sleep(POLL_SECONDS)
