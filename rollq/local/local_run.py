"""Drives one job on this machine until it stops: on workers of its own, or in this process."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Generator, Iterator

from rollq.api.following.steps import OnStep, StepFeed, last_complete_step
from rollq.api.status import status_of
from rollq.local.console import say
from rollq.local.placement import place_for_job, ranks_that_fit
from rollq.local.progress import new_display
from rollq.local.run_ui import LocalUi
from rollq.local.stack import Stack
from rollq.pipeline.system.gpus import visible_gpus
from rollq.schemas.errors import RollqError, describe
from rollq.workers.background import Repeating
from rollq.workers.execution.inline import run_inline
from rollq.workers.ledger.ledger import Ledger, UnknownJob
from rollq.workers.ledger.memory_ledger import MemoryLedger
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.lifecycle.archive import archive
from rollq.workers.lifecycle.owners import this_process
from rollq.workers.plan import control, ownership
from rollq.workers.plan.outbox import turns
from rollq.workers.plan.restoring import restore
from rollq.workers.plan.state import Ending, JobState
from rollq.workers.plan.units import Units
from rollq.workers.settings import Settings
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from rollq.workers.tracking.links import run_link
from rollq.workers.tracking.outbox import Outbox
from rollq.workers.tracking.usage import Usage

# How long the workers get to log the last steps, before this process takes that over.
LOGGING_GRACE_SECONDS = 10
# After this long, the run says that it waits for MLflow.
QUIET_SECONDS = 10
POLL_SECONDS = 0.2
INLINE_LOGGING_SECONDS = 0.5

# Makes a job go on, and yields whenever there may be progress to show.
Driver = Generator[None, None, None]


class LocalRun:
    """A stored job that this process trains, with the ledger and the display that it needs."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        state: JobState,
        stack: Stack,
        ui: LocalUi | None,
        on_step: OnStep | None = None,
    ) -> None:
        self._settings = settings
        self._store = store
        self._job_store = JobStore(store, state.id)
        self._stack = stack
        self._ui = ui
        # As it was last read from the ledger.
        self._state = state
        self._display = new_display(after=state.step)
        # A job that is resumed has had its earlier steps passed on.
        self._feed = StepFeed(on_step, after=last_complete_step(state))
        self._ledger: Ledger = MemoryLedger()
        self._ledger.create(state)
        # This process's own, which an inline run has from the start.
        self._outbox: Outbox | None = None

    def train(self, redis_server: str | None, threads: int | None) -> JobState:
        """Trains the job, inline if there is no `redis_server`, and returns its final state."""
        if redis_server:
            driver = self._drive_workers(redis_server, threads)
        else:
            driver = self._drive_inline(threads)
        with self._display:
            try:
                with contextlib.closing(driver):
                    for _ in driver:
                        self._refresh()
                        self._feed.advance(self._job_store, self._state)
            except KeyboardInterrupt:
                self._close("cancelled", "Interrupted.")
                self._refresh()
                say(f"To go on from step {self._state.step}: rollq resume {self._state.id}")
                # The workers may have been ahead, and a resume starts after these steps.
                self._feed.advance(self._job_store, self._state)
                raise
            except Exception as error:
                self._close("failed", describe(error))
                if self._feed.has_raised or not isinstance(error, RollqError):
                    raise
            else:
                # Only a job that is still active gets this ending.
                self._close("failed", "The job stopped with no unit left to run.")
            self._refresh()
        self._feed.advance(self._job_store, self._state)
        return self._state

    def _drive_workers(self, redis_server: str, threads: int | None) -> Driver:
        """Keeps workers running until the job has stopped and is logged, or they give that up."""
        self._start_workers(redis_server, threads)
        last_step = 0
        deadline = math.inf
        while time.monotonic() < deadline:
            state = self._state
            if not state.is_active and state.is_at_rest:
                return
            if state.step > last_step:
                self._stack.forget_deaths()
            last_step = state.step
            self._stack.restart_dead()
            if state.is_active or state.holder or _is_being_logged(state):
                deadline = time.monotonic() + LOGGING_GRACE_SECONDS
            time.sleep(POLL_SECONDS)
            yield

    def _start_workers(self, redis_server: str, threads: int | None) -> None:
        """Moves the job into a private Redis, and starts the workers that suit it."""
        state = self._state
        redis_url = self._stack.start_redis(redis_server, logs=state.id)
        ledger = RedisLedger(redis_url)
        # So that `rollq status`, `pause` and `cancel` reach it from another terminal.
        state.owner = this_process().model_copy(update={"redis_url": redis_url})
        ledger.create(state)
        self._ledger = ledger
        self._job_store.write_state(state)
        gpus = [gpu.name for gpu in visible_gpus()]
        ranks = self._ranks_that_fit(len(gpus))
        job = self._job_store.read_job(state)
        places = place_for_job(gpus, job.for_evaluation() if job.only_evaluates else job, ranks)
        self._stack.start_workers(redis_url, places, threads, logs=state.id)

    def _ranks_that_fit(self, gpus: int) -> int | None:
        """Returns the ranks that the job needs of so many GPUs, and warns if it does not fit."""
        if not gpus:
            return None
        if not self._state.steps:
            return 1
        with self._job_store.inputs(self._state, weights=False) as inputs:
            return ranks_that_fit(inputs, gpus, self._warn_of_memory)

    def _warn_of_memory(self, warning: str) -> None:
        self._ledger.change(self._state.id, control.warn, "memory", warning)
        self._refresh()

    def _drive_inline(self, threads: int | None) -> Driver:
        """Runs the job's units in this thread, while another logs to MLflow."""
        from rollq.pipeline.models.devices import use_threads

        use_threads(threads)
        # For its warning. Inline, the job has only one sampler's GPUs.
        gpus_per_sampler = self._job_store.read_job(self._state).generate.tensor_parallel_size
        self._ranks_that_fit(len(visible_gpus()[:gpus_per_sampler]))
        job_id = self._state.id
        outbox = self._outbox = Outbox(self._ledger, self._store, self._settings, "inline")
        usage = Usage()

        def log() -> None:
            outbox.drain(job_id)
            outbox.log_usage(self._ledger.read(job_id), {"inline": usage.read()})

        logging = Repeating(log, INLINE_LOGGING_SECONDS)
        try:
            yield from run_inline(self._ledger, self._store, job_id)
        finally:
            logging.stop()

    def _refresh(self) -> None:
        """Reads the job's state again, and shows what is new in it."""
        # If Redis died, the next turn of the driver starts it again.
        with contextlib.suppress(RollqError):
            self._state = self._ledger.read(self._state.id)
        state = self._state
        charts_url = self._charts_url()
        if charts_url and state.tracking.experiment_id and state.tracking.run_id:
            link = run_link(charts_url, state.tracking.experiment_id, state.tracking.run_id)
            self._display.show_link(link)
        self._display.show_steps(self._job_store, state)
        if state.origin and state.origin.waiting:
            self._display.say_once(f"waiting: {state.origin.waiting}")
        self._display.show(status_of(state))

    def _charts_url(self) -> str | None:
        """Returns the address of the user's MLflow, or of the local UI once that answers."""
        if not self._ui:
            return self._settings.tracking_page
        try:
            return self._ui.url if self._ui.can_be_linked() else None
        except RollqError as error:
            self._display.say_once(f"warning: {error} Training and logging go on.", "yellow")
            return None

    def _close(self, ending: Ending, error: str) -> None:
        """Ends the job if it is still active, and leaves the truth in the store and in MLflow."""
        job_id = self._state.id
        # A second Ctrl-C must not leave processes running.
        with _ignoring_ctrl_c():
            self._stack.stop_workers()
            outbox = self._outbox or self._take_over_from_workers()
            self._ledger.change(job_id, ownership.close_run, ending, error)
            self._state = self._ledger.read(job_id)
            # With no room even for this, a resume starts from the store's last step.
            with contextlib.suppress(OSError, RollqError):
                archive(self._ledger, self._job_store, job_id)
        self._finish_logging(outbox)

    def _take_over_from_workers(self) -> Outbox:
        """Moves the job into a ledger in memory, as no worker is left and Redis may have failed."""
        job_id = self._state.id
        memory = MemoryLedger()
        try:
            memory.create(self._ledger.read(job_id))
        except (RollqError, UnknownJob):
            # The units of the last reading would be fetched from that Redis.
            memory.create(self._state.model_copy(update={"units": Units()}))
            # The workers may have stored more since. Read later, it would undo the job's ending.
            with contextlib.suppress(OSError, RollqError):
                memory.change(job_id, restore, self._job_store.read_state())
        memory.change(job_id, turns.end_turns)
        self._ledger = memory
        return Outbox(memory, self._store, self._settings, "run")

    def _finish_logging(self, outbox: Outbox) -> None:
        """Logs the rest of the job, and says so if that takes long or is interrupted."""
        later = f"`rollq sync {self._state.id}` logs the rest later."
        quiet_until = time.monotonic() + QUIET_SECONDS

        def explain_wait() -> None:
            if time.monotonic() > quiet_until:
                self._display.say_once(f"Waiting for MLflow. After Ctrl-C, {later}")

        try:
            outbox.finish(self._state.id, explain_wait)
        except UnknownJob:
            # It was resumed elsewhere meanwhile, and is logged from there.
            self._ledger.create(self._state)
        except KeyboardInterrupt:
            say(f"MLflow is behind. {later}", "yellow")
            raise


def _is_being_logged(state: JobState) -> bool:
    """Says whether a worker gets on with the job's outbox, such as with uploading the model."""
    is_failing = state.tracking.error or any(retry.failures for retry in turns.all_retries(state))
    return not is_failing and turns.is_in_a_turn(state, time.time())


@contextlib.contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # Only the main thread gets signals.
        return
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
