"""Prints a job's status, and tables, as the commands show them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from rollq.api.summaries import summarise, summarise_evaluation
from rollq.local.console import results, say
from rollq.schemas.errors import printable
from rollq.schemas.redaction import redact

if TYPE_CHECKING:
    from rollq.api.status import JobStatus

MAX_CELL_WIDTH = 80
FAILURE = re.compile(r"(?P<summary>\S+ failed on [^\n]*)\n(?P<trace>.+)", re.DOTALL)


def show_status(status: "JobStatus") -> None:
    """Prints a job's status, with a labelled line for each part that it has."""
    lines = [
        ("job", status.id),
        ("state", status.state),
        ("step", f"{status.step} of {status.steps}"),
        ("model from" if status.source_job else "branch of", status.parent),
        ("priority", str(status.priority or "")),
        ("worker", status.worker),
        ("plan", f"{status.plan}. {status.plan_reason}"),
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
    """Prints a table, or the message `if_empty` if it has no rows.

    The lines are plain text, which stays quick for thousands of rows and can be given to grep.
    """
    if not rows:
        say(if_empty)
        return
    titles = [name.upper() for name in header]
    table = [[_cell_text(cell) for cell in row] for row in (titles, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        padded = [text.ljust(width) for text, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    print(printable(redact("\n".join(lines))))


def shorten_repeats(texts: Iterable[str]) -> Iterator[str]:
    """Yields a job's events, each without its traceback if an earlier one had the same."""
    shown: list[str] = []
    for text in texts:
        failure = FAILURE.fullmatch(text)
        if not failure:
            yield text
            continue
        trace = failure["trace"]
        # Long events are cut, each at another place in the traceback.
        if any(trace.startswith(earlier) or earlier.startswith(trace) for earlier in shown):
            yield f"{failure['summary']} (the same traceback as above)"
        else:
            shown.append(trace)
            yield text


def _cell_text(cell: object) -> str:
    """Returns a value as one line that fits a cell."""
    if cell is None:
        return ""
    one_line = " ".join(str(cell).split())
    return one_line[:MAX_CELL_WIDTH]
