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
    """A line for each step and each warning, and on a terminal a live bar below them."""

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
        self._seconds: list[float] = []
        self._said: set[str] = set()
        self.step = 0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._bar.stop()

    def show_step(self, step: int, steps: int, metrics: "Metrics") -> None:
        self.step = step
        self._seconds.append(metrics["step/seconds"] or 0.0)
        # The median, as the first step also loads the model.
        seconds = statistics.median(self._seconds[-STEPS_IN_ESTIMATE:])
        left = datetime.timedelta(seconds=round(seconds * (steps - step)))
        say(f"step {step:>{len(str(steps))}}/{steps}  {summarise(metrics)}  {left} left")
        self._bar.update(self._task, completed=step, total=steps, description=f"{left} left")

    def show(self, status: "JobStatus") -> None:
        if status.step > self.step and status.metrics:
            self.show_step(status.step, status.steps, status.metrics)
        if status.evaluation:
            self.say_once(f"eval {summarise_evaluation(status.evaluation)}", "cyan")
        if not self._seconds:
            doing = (
                f"loading the model, then step {status.step + 1}"
                if status.state == "running"
                else "starting"
            )
            self._bar.update(self._task, description=doing)
        if status.stopped:
            self.say_once(f"stopping: {status.stopped}", "cyan")
        for warning in status.warnings:
            self.say_once(f"warning: {warning}", "yellow")

    def say_once(self, text: str, style: str = "") -> None:
        if text not in self._said:
            self._said.add(text)
            say(text, style)
