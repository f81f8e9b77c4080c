"""The third part: runs the benchmark, and makes a table of what it has measured."""

from collections.abc import Sequence

from ops.gpu_check.report import Report
from ops.gpu_check.running import Run

COLUMNS = ("tokens a rollout", "trainer", "tokens a second", "share of peak", "peak GB", "notes")


def check(run: Run, report: Report) -> None:
    ended = run.python("ops.gpu_check.benchmark", str(run.scratch / "benchmark"), run.device)
    rows = [event["row"] for event in ended.events if "row" in event]
    for event in ended.events:
        if "note" in event:
            report.say(event["note"])
        if "failure" in event:
            report.fail(event["failure"], event.get("details", ""))
    if rows:
        # By length. The sort is stable, so rollq stays before plain transformers.
        report.say(_table([COLUMNS, *sorted(rows, key=lambda row: int(row[0]))]))
    if ended.status != 0:
        report.fail(f"The benchmark {ended.how}", ended.output)


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
