"""What the commands show. Text from users and models is never read as markup or escape codes."""

import datetime
import re
import statistics
from collections.abc import Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.text import Text

from rollq.schemas.errors import printable
from rollq.schemas.redaction import redact

if TYPE_CHECKING:
    from rollq.schemas.metrics import Metrics
    from rollq.status import JobStatus

STEPS_IN_ESTIMATE = 10
CELL_WIDTH = 80

# Results go to stdout, and progress and errors to stderr.
results = Console(soft_wrap=True)
messages = Console(soft_wrap=True, stderr=True)


def say(text: str, style: str = "", console: Console = messages) -> None:
    console.print(Text(printable(redact(text)), style))


def show_status(status: "JobStatus") -> None:
    lines = [
        ("job", status.id),
        ("state", status.state),
        ("step", f"{status.step} of {status.steps}"),
        ("branch of", status.parent),
        ("priority", str(status.priority or "")),
        ("worker", status.worker),
        ("kept steps", ", ".join(map(str, status.checkpoints))),
        ("latest", summarise(status.metrics) if status.metrics else None),
        ("limited by", status.limited_by),
        ("eval", summarise_evaluation(status.evaluation) if status.evaluation else None),
        ("best step", str(status.best_step or "")),
        ("waiting", status.waiting),
        ("stopped", status.stopped),
        ("error", status.error),
        *(("warning", warning) for warning in status.warnings),
        ("mlflow run", status.mlflow_run_id),
    ]
    for label, text in lines:
        if text:
            say(f"{label:<11}{text}", console=results)


def show_table(header: Sequence[str], rows: Sequence[Sequence[object]], if_empty: str) -> None:
    """As plain lines, which stay quick for thousands of rows and can be given to grep."""
    if not rows:
        say(if_empty)
        return
    cells = [
        [" ".join(str("" if cell is None else cell).split())[:CELL_WIDTH] for cell in row]
        for row in ([name.upper() for name in header], *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    print(printable(redact("\n".join(lines))))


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


def summarise(metrics: "Metrics") -> str:
    length, seconds = metrics["generate/response_len_mean"], metrics["step/seconds"]
    kl = f"  KL {metrics['logprob/response_kl']:5.2f}" if "logprob/response_kl" in metrics else ""
    return (
        f"reward {number(metrics['reward/mean'])}{kl}  length {length:5.1f}  {seconds:5.1f} s/step"
    )


def summarise_evaluation(metrics: "Metrics") -> str:
    passes = "".join(
        f"  pass@{found[1]} {number(value)}"
        for name, value in metrics.items()
        if (found := re.fullmatch(r"eval/pass_at_(\d+)", name))
    )
    return f"at step {metrics['step']}: reward {number(metrics['eval/reward_mean'])}{passes}"


def number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"
