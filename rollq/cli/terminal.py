"""Prints a job's status, and tables, as the commands show them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rollq.api.summaries import summarise, summarise_evaluation
from rollq.local.console import results, say
from rollq.schemas.errors import printable
from rollq.schemas.redaction import redact

if TYPE_CHECKING:
    from rollq.api.status import JobStatus

CELL_WIDTH = 80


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
