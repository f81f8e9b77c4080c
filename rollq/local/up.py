"""`rollq up`: a queue on this machine, which is there again with its jobs at the next start."""

import contextlib
import os
import time

from filelock import FileLock, Timeout

from rollq.local.console import say
from rollq.local.placement import place_workers
from rollq.local.stack import Stack, find_redis_server
from rollq.pipeline.system.gpus import visible_gpus
from rollq.schemas.errors import InputError, RollqError
from rollq.workers.ledger.ledger import UnknownJob
from rollq.workers.ledger.redis_ledger import ALL, RedisLedger
from rollq.workers.lifecycle.archive import reconcile
from rollq.workers.settings import LOCAL_REDIS_URL_FILE, Settings
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store

# Deaths that are further apart than this are not those of a process that cannot start.
HEALTHY_SECONDS = 120


def serve_queue(ui: bool, threads: int | None, gpus_per_sampler: int = 1) -> None:
    settings, program = Settings.from_environment(), find_redis_server()
    if os.environ.get("ROLLQ_REDIS_URL"):
        raise InputError(
            "ROLLQ_REDIS_URL is set, so jobs would go there and not to this queue. Unset it, or "
            "join that Redis with `rollq worker start`."
        )
    if not program:
        raise InputError("no redis-server or valkey-server is on PATH. Install one of them.")
    url_file = settings.home / LOCAL_REDIS_URL_FILE
    with contextlib.ExitStack() as held:
        try:
            url_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            held.enter_context(FileLock(url_file.with_name("lock"), timeout=0))
        except Timeout:
            raise InputError(f"`rollq up` is already running for {settings.home}.") from None
        except OSError as error:
            raise InputError(
                f"ROLLQ_HOME: {error}. Set it to a folder that you can write."
            ) from None
        stack = held.enter_context(Stack(settings))
        url = stack.start_redis(program, "up", data=url_file.parent)
        url_file.write_text(url, encoding="utf-8")
        held.callback(url_file.unlink, missing_ok=True)
        _catch_up(url, Store(settings.store_url))
        places = place_workers([gpu.name for gpu in visible_gpus()], gpus_per_sampler)
        stack.start_workers(url, places, threads, "up")
        charts = stack.start_ui() if ui and not settings.tracking_uri else settings.tracking_page
        say("The queue is up. In another terminal: rollq submit JOB. Ctrl-C stops it.", "bold")
        say(f"logs: {settings.home / 'logs' / 'up'}")
        if charts:
            say(f"charts: {charts}/#/experiments?workflowType=machine_learning")
        try:
            _supervise(stack)
        except KeyboardInterrupt:
            say("Writing a checkpoint, if a job is running. Ctrl-C again skips it.")
            with contextlib.suppress(KeyboardInterrupt):
                stack.stop_workers(gracefully=True)


def _catch_up(url: str, store: Store) -> None:
    """Jobs may have been resumed or removed while the queue was down."""
    ledger = RedisLedger(url, keep_waiting=lambda: True)
    for state in ledger.jobs(ALL):
        with contextlib.suppress(RollqError, UnknownJob):
            job_store = JobStore(store, state.id)
            if job_store.exists():
                reconcile(ledger, job_store, state.id)
            elif not state.is_active:
                ledger.delete(state.id)


def _supervise(stack: Stack) -> None:
    healthy_at = time.monotonic()
    while True:
        if is_due := time.monotonic() - healthy_at > HEALTHY_SECONDS:
            healthy_at = time.monotonic()
        stack.restart_dead(made_progress=is_due)
        time.sleep(0.5)
