"""Shows a job's progress while it trains."""

import datetime
import statistics
import time
from types import TracebackType
from typing import TYPE_CHECKING, Self

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from rollq.api.summaries import summarise, summarise_evaluation
from rollq.local.console import messages, say

if TYPE_CHECKING:
    from rollq.api.client import Client
    from rollq.api.following.panel import NotebookPanel
    from rollq.api.status import JobStatus
    from rollq.schemas.metrics import Metrics
    from rollq.workers.plan.state import JobState
    from rollq.workers.store.job_store import JobStore

STEPS_IN_ESTIMATE = 10
WATCH_POLL_SECONDS = 0.5


class ProgressDisplay:
    """A display with a line for each step and warning, and on a terminal a live bar below."""

    def __init__(self, after: int = 0) -> None:
        self._bar = Progress(
            SpinnerColumn(),
            BarColumn(),
            TextColumn("{task.description}", markup=False),
            console=messages,
            transient=True,
            disable=not messages.is_terminal,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("starting", total=None)
        self._step_seconds: list[float] = []
        self._said: set[str] = set()
        # The last step that has its line.
        self.step = after

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._bar.stop()

    def show_link(self, link: str) -> None:
        self.say_once(f"charts: {link}")

    def show_steps(self, job_store: "JobStore", state: "JobState") -> None:
        """Prints the steps before the latest, as several may have ended since the last look."""
        for step in range(self.step + 1, state.step):
            self.show_step(step, state.steps, job_store.read_record(state, step).metrics)

    def show_step(self, step: int, steps: int, metrics: "Metrics") -> None:
        """Prints a finished step's line, with an estimate of the time that is left."""
        self.step = step
        self._step_seconds.append(metrics["step/seconds"] or 0.0)
        # The median, as the first step also loads the model.
        seconds = statistics.median(self._step_seconds[-STEPS_IN_ESTIMATE:])
        left = datetime.timedelta(seconds=round(seconds * (steps - step)))
        width = len(str(steps))
        say(f"step {step:>{width}}/{steps}  {summarise(metrics)}  {left} left")
        self._bar.update(self._task, completed=step, total=steps, description=f"{left} left")

    def show(self, status: "JobStatus") -> None:
        """Prints whatever in the status has not been printed yet."""
        if status.step > self.step and status.metrics:
            self.show_step(status.step, status.steps, status.metrics)
        if status.evaluation and status.steps:
            self.say_once(f"eval {summarise_evaluation(status.evaluation)}", "cyan")
        if not self._step_seconds:
            if status.state == "running" and not status.steps:
                doing = "loading the model, then evaluating it"
            elif status.state == "running":
                doing = f"loading the model, then step {status.step + 1}"
            else:
                doing = "starting"
            self._bar.update(self._task, description=doing)
        if status.stopped:
            self.say_once(f"stopping: {status.stopped}", "cyan")
        for warning in status.warnings:
            self.say_once(f"warning: {warning}", "yellow")

    def say_once(self, text: str, style: str = "") -> None:
        if text not in self._said:
            self._said.add(text)
            say(text, style)


def new_display(after: int) -> "ProgressDisplay | NotebookPanel":
    """Returns the display that suits this process, for a job that has finished so many steps."""
    from rollq.api.following.notebook import in_notebook

    if not in_notebook():
        return ProgressDisplay(after)
    from rollq.api.following.panel import NotebookPanel

    return NotebookPanel()


def watch_job(client: "Client", job_id: str) -> "JobStatus":
    """Shows a job's progress until it has stopped and freed its worker, and returns its status."""
    from rollq.api.following.notebook import in_notebook
    from rollq.workers.faults import Outage

    if in_notebook():
        return client.wait(job_id)
    found = client.status(job_id)
    with ProgressDisplay() as display:
        while True:
            display.show(found)
            if not (found.is_active or found.worker):
                return found
            if found.waiting:
                display.say_once(f"waiting: {found.waiting}")
            time.sleep(WATCH_POLL_SECONDS)
            try:
                found = client.status(job_id)
            except Outage as error:
                display.say_once(f"waiting: {error}", "yellow")


def how_it_stopped(status: "JobStatus") -> str:
    """Says why a job has not succeeded, and how to go on with it."""
    message = f"{status.id} {status.state}. {status.error or ''}".strip()
    if "rollq resume" not in message:
        message += f"\nTo go on from step {status.step}: rollq resume {status.id}"
    return message
