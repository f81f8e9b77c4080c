"""Prints a job's status, and tables, as the commands show them."""

import datetime
import re
import shutil
import sys
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from rollq.api.summaries import summarise, summarise_evaluation
from rollq.local.console import results, say
from rollq.schemas.errors import printable
from rollq.schemas.redaction import redact

if TYPE_CHECKING:
    from rollq.api.status import JobStatus

MAX_CELL_WIDTH = 80
MAX_FOLDABLE_WIDTH = 300
GAP = "  "
INDENT = "    "
# For a cell without a value, so that scripts find the later ones in their places.
NOTHING = "-"
FAILURE = re.compile(r"(?P<summary>\S+ failed on [^\n]*)\n(?P<trace>.+)", re.DOTALL)


def show_status(status: "JobStatus", link: str | None = None) -> None:
    """Prints a job's status, with a labelled line for each part that it has."""
    lines = [
        ("job", status.id),
        ("owner", status.owner),
        ("sweep", status.sweep),
        ("overrides", " ".join(status.overrides)),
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
        ("charts", link),
    ]
    for label, text in lines:
        if text:
            say(f"{label:<11}{text}", console=results)


def show_table(
    header: Sequence[str],
    rows: Sequence[Sequence[object]],
    if_empty: str,
    *,
    foldable: Collection[str] = (),
    stressed: Collection[int] = (),
) -> None:
    """Prints a table, or the message `if_empty` if it has no rows.

    The lines are plain text, which stays quick for thousands of rows and can be given to grep.
    Only a terminal shows the `stressed` rows in colour. If it is too narrow, those last columns
    that are `foldable` go under their rows.
    """
    if not rows:
        say(if_empty)
        return
    titles = [name.upper() for name in header]
    limits = [MAX_FOLDABLE_WIDTH if name in foldable else MAX_CELL_WIDTH for name in header]
    table = [list(map(_cell_text, row, limits)) for row in (titles, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    room = terminal_width()
    while room and sum(widths) + len(GAP) * (len(widths) - 1) > room:
        if header[len(widths) - 1] not in foldable:
            break
        widths.pop()
    kept = len(widths)
    lines = []
    for index, row in enumerate(table):
        lines.append(GAP.join(map(str.ljust, row, widths)).rstrip())
        for title, text in zip(header[kept:], row[kept:], strict=True):
            if room and index and text:
                lines[-1] += "\n" + textwrap.fill(
                    f"{title}: {text}", room, initial_indent=INDENT, subsequent_indent=INDENT
                )
    if room and stressed:
        for index, line in enumerate(lines, start=-1):
            say(line, "bold green" if index in stressed else "", results)
    else:
        print(printable(redact("\n".join(lines))))


def terminal_width() -> int | None:
    """Returns the columns of the terminal that shows results, or None if they go to a script."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def clock(seconds: float) -> str:
    """Formats seconds since 1970 as the local date and time."""
    return datetime.datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M:%S")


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


def _cell_text(cell: object, limit: int) -> str:
    """Returns a value as one line that fits a cell."""
    if cell is None:
        return ""
    return cut(" ".join(str(cell).split()), limit)


def cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"
