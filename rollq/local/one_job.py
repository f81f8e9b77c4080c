"""`rollq run`: one job on this machine, from its file to its export."""

import contextlib
import functools
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path

from rollq.api.lookup import Lookup
from rollq.api.resuming import resumed_from_store, steps_to_resume
from rollq.api.status import JobStatus, status_of, this_process
from rollq.examples import job_file
from rollq.local.console import say
from rollq.local.placement import place_for_job
from rollq.local.progress import ProgressDisplay
from rollq.local.stack import Stack, find_redis_server
from rollq.pipeline.engines.choice import check_vllm
from rollq.pipeline.rewards.process import check_keys
from rollq.pipeline.system.gpus import visible_gpus
from rollq.schemas.errors import InputError, RollqError, describe
from rollq.schemas.job_file import load_job
from rollq.workers.background import Repeating
from rollq.workers.execution.inline import run_inline
from rollq.workers.ledger.ledger import Ledger, MemoryLedger
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.lifecycle.archive import archive
from rollq.workers.lifecycle.export import check_target, export_job
from rollq.workers.lifecycle.submit import store_job
from rollq.workers.plan import control
from rollq.workers.plan.leases import is_free
from rollq.workers.plan.state import Ending, JobState
from rollq.workers.settings import Settings
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from rollq.workers.tracking.mlflow_setup import run_link
from rollq.workers.tracking.outbox import Outbox
from rollq.workers.tracking.usage import Usage

# How long the workers get to log the last steps, before this process takes that over.
LOGGING_GRACE_SECONDS = 10


def run(
    job: str | Path,
    overrides: Sequence[str] = (),
    *,
    out: str | Path | None = None,
    inline: bool = False,
    ui: bool = True,
    threads: int | None = None,
) -> JobStatus:
    """Trains a job file or `example:NAME`, showing progress, and returns its final status."""
    lookup, loaded = Lookup(Settings.from_environment()), load_job(job_file(job), overrides)
    check_vllm(loaded)
    check_keys(loaded)
    submit = functools.partial(store_job, loaded, lookup.store, this_process(), overrides=overrides)
    return _train(lookup, submit, out, inline, ui, threads)


def resume(
    job_id: str,
    steps: int | None = None,
    *,
    out: str | Path | None = None,
    inline: bool = False,
    ui: bool = True,
    threads: int | None = None,
    force: bool = False,
) -> JobStatus:
    """Like `run`, for a job that has stopped, and to `steps` in all if that is given."""
    lookup = Lookup(Settings.from_environment())
    found = lookup.find(job_id)
    length = steps_to_resume(found, steps, force)
    if found.ledger and (found.state.is_active or found.state.holder):
        raise InputError(f"{job_id} is in the queue. Pause it first, to train it here.")
    if found.state.is_active and not (found.state.owner or found.ledger or found.is_lost or force):
        raise InputError(
            f"{job_id} is in a queue that may be running it. Set ROLLQ_REDIS_URL or start "
            "`rollq up`; if that queue is gone, resume it here with --force."
        )
    check_vllm(job := found.job_store.read_job(found.state))
    check_keys(job)

    def take_over() -> JobState:
        found.job_store.write_state(state := resumed_from_store(found, length, this_process()))
        if found.ledger:
            found.ledger.delete(job_id)
        return state

    return _train(lookup, take_over, out, inline, ui, threads)


def _train(
    lookup: Lookup,
    prepare: Callable[[], JobState],
    out: str | Path | None,
    inline: bool,
    ui: bool,
    threads: int | None,
) -> JobStatus:
    settings, store = lookup.settings, lookup.store
    if out is not None:
        check_target(Path(out))
    redis_server = None if inline else find_redis_server()
    with Stack(settings) as stack:
        # It starts during the check, when a core is idle, and not during the first step.
        ui_url = stack.start_ui() if ui and not settings.tracking_uri else None
        state = prepare()
        say(f"job {state.id}", "bold")
        if not inline and not redis_server:
            say("No redis-server or valkey-server is on PATH, so the job runs inline.", "yellow")
        state = _LocalRun(settings, store, state, stack, ui_url).train(redis_server, threads)
    if out is not None and state.state == "succeeded":
        export_job(JobStore(store, state.id), state, Path(out))
    return status_of(state)


class _LocalRun:
    def __init__(
        self, settings: Settings, store: Store, state: JobState, stack: Stack, ui_url: str | None
    ) -> None:
        self._settings, self._store, self._state = settings, store, state
        self._job_store = JobStore(store, state.id)
        self._stack, self._ui_url = stack, ui_url
        self._display = ProgressDisplay()
        self._display.step = state.step
        self._ledger: Ledger = MemoryLedger()
        self._ledger.create(state)

    def train(self, redis_server: str | None, threads: int | None) -> JobState:
        with self._display:
            try:
                driver = (
                    self._on_workers(redis_server, threads)
                    if redis_server
                    else self._inline(threads)
                )
                with contextlib.closing(driver):
                    for _ in driver:
                        self._show()
                self._close("failed", "The job stopped with no unit left to run.")
            except KeyboardInterrupt:
                self._close("cancelled", "Interrupted.")
                say(f"To go on from step {self._state.step}: rollq resume {self._state.id}")
                raise
            except Exception as error:
                self._close("failed", describe(error))
                if not isinstance(error, RollqError):
                    raise
            self._show()
        return self._state

    def _on_workers(self, redis_server: str, threads: int | None) -> Generator[None, None, None]:
        redis_url = self._stack.start_redis(redis_server, self._state.id)
        ledger = RedisLedger(redis_url)
        # So that `rollq status`, `pause` and `cancel` reach it from another terminal.
        self._state.owner = this_process().model_copy(update={"redis_url": redis_url})
        ledger.create(self._state)
        self._ledger = ledger
        self._job_store.write_state(self._state)
        gpus, job = [gpu.name for gpu in visible_gpus()], self._job_store.read_job(self._state)
        self._stack.start_workers(redis_url, place_for_job(gpus, job), threads, self._state.id)
        step, deadline = 0, float("inf")
        while (self._state.is_active or not self._state.is_at_rest) and time.monotonic() < deadline:
            self._stack.restart_dead(made_progress=self._state.step > step)
            step = self._state.step
            lease = self._state.tracking.lease
            # A live lease is a worker at work, such as on uploading the model.
            is_logging = not (self._state.tracking.error or is_free(lease, time.time()))
            if self._state.is_active or self._state.holder or is_logging:
                deadline = time.monotonic() + LOGGING_GRACE_SECONDS
            time.sleep(0.2)
            yield

    def _inline(self, threads: int | None) -> Generator[None, None, None]:
        from rollq.pipeline.models.loading import use_threads

        use_threads(threads)
        outbox = Outbox(self._ledger, self._store, self._settings, "inline")
        usage = Usage()

        def log() -> None:
            outbox.drain(self._state.id)
            outbox.log_usage(self._ledger.read(self._state.id), {"inline": usage.read()})

        logging = Repeating(log, 0.5)
        try:
            yield from run_inline(self._ledger, self._store, self._state.id)
        finally:
            logging.stop()

    def _show(self) -> None:
        # If Redis died, the next turn of the driver starts it again.
        with contextlib.suppress(RollqError):
            self._state = self._ledger.read(self._state.id)
        state = self._state
        if (
            (base_url := self._charts_url())
            and state.tracking.experiment_id
            and state.tracking.run_id
        ):
            link = run_link(base_url, state.tracking.experiment_id, state.tracking.run_id)
            self._display.say_once(f"charts: {link}")
        for step in range(self._display.step + 1, state.step):
            self._display.show_step(
                step, state.steps, self._job_store.read_record(state, step).metrics
            )
        self._display.show(status_of(state))

    def _charts_url(self) -> str | None:
        if not self._ui_url:
            return self._settings.tracking_page
        try:
            return self._ui_url if self._stack.ui_is_up() else None
        except RollqError as error:
            self._display.say_once(f"warning: {error} Training and logging go on.", "yellow")
            return None

    def _close(self, ending: Ending, error: str) -> None:
        """Ends the job if it is still active, and leaves the truth in the store and in MLflow."""
        with _uninterrupted():
            self._stack.stop_workers()
            with contextlib.suppress(RollqError):
                self._state = self._ledger.read(self._state.id)
            # From here on no other process is left, and Redis may be what failed.
            self._ledger = MemoryLedger()
            self._state.units = {}
            self._state.holder, self._state.yielding = None, False
            if self._state.is_active:
                control.end(self._state, time.time(), ending, error)
            self._ledger.create(self._state)
            # With no room even for this, a resume starts from the store's last step.
            with contextlib.suppress(OSError, RollqError):
                archive(self._ledger, self._job_store, self._state.id)
        with contextlib.suppress(OSError, RollqError):
            outbox = Outbox(self._ledger, self._store, self._settings, "run")
            outbox.drain(self._state.id, alone=True)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """A second Ctrl-C must not leave processes running."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
