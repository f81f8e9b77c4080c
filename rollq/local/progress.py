"""Shows a job's progress while it trains."""

import datetime
import statistics
from types import TracebackType
from typing import TYPE_CHECKING, Self

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from rollq.api.summaries import summarise, summarise_evaluation
from rollq.local.console import messages, say

if TYPE_CHECKING:
    from rollq.api.status import JobStatus
    from rollq.schemas.metrics import Metrics

STEPS_IN_ESTIMATE = 10


class ProgressDisplay:
    """A display with a line for each step and warning, and on a terminal a live bar below."""

    def __init__(self) -> None:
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
        self.step = 0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._bar.stop()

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
        if status.evaluation:
            self.say_once(f"eval {summarise_evaluation(status.evaluation)}", "cyan")
        if not self._step_seconds:
            if status.state == "running":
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
