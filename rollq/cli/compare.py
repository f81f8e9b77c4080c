"""`rollq compare`: shows what differs between jobs and how each did, with the best first."""

import json
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated

import typer

from rollq.api.summaries import number
from rollq.cli.completion import job_ids
from rollq.cli.shared import AsJson, print_json
from rollq.cli.terminal import NOTHING, cut, show_table
from rollq.local.console import results as stdout
from rollq.local.console import say

if TYPE_CHECKING:
    from rollq.api.results.comparing import Result
    from rollq.workers.plan.state import JobState

# With more, the settings share one column, which a narrow terminal can put on a line of its own.
MAX_SETTING_COLUMNS = 4
MAX_VALUE_LENGTH = 28
RANKINGS = {
    "eval/reward_mean": "the best evaluation's mean reward",
    "eval/loss": "the best evaluation's loss, lowest first",
    "eval/teacher_kl": "the best evaluation's KL from the teacher, lowest first",
    "reward/mean": "recent training reward",
}


def compare(
    ids: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ID]...",
            help="The ids of the jobs or sweeps to compare. By default your latest sweep, or if "
            "there is none your latest jobs of one name.",
            autocompletion=job_ids,
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what differs between jobs and how each did, with the best first."""
    from rollq.api.lookup import Lookup
    from rollq.api.results.comparing import compare_jobs
    from rollq.api.results.linking import link_to
    from rollq.workers.settings import Settings

    lookup = Lookup(Settings.from_environment())
    comparison = compare_jobs(lookup, ids or [])
    if as_json:
        print_json(comparison.as_rows())
        return
    results = comparison.results
    sweeps = {result.entry.state.sweep for result in results}
    sweep = sweeps.pop() if len(sweeps) == 1 else None
    say(_heading(results, sweep), "bold", stdout)
    _show_results(results)
    for caveat in comparison.caveats:
        say(caveat, "yellow", stdout)
    best = results[0]
    export = _export_command(best.entry.state)
    if best.is_best and export:
        say(f"To get the best model: {export}")
    link = link_to(lookup, [result.id for result in results])
    ui_command = f"rollq ui {sweep or best.id}" if ids else "rollq ui"
    say(f"charts: {link}" if link else f"To see the charts: {ui_command}")


def _export_command(state: "JobState") -> str | None:
    """Writes the command that exports the model that a job was ranked by, if rollq trained it."""
    if state.kept_steps:
        return f"rollq export {state.id} DIR{' --best' if state.best else ''}"
    if state.origin and state.origin.step:
        return f"rollq export {state.origin.job_id} DIR --step {state.origin.step}"
    return None


def _heading(results: list["Result"], sweep: str | None) -> str:
    jobs = "1 job" if len(results) == 1 else f"{len(results)} jobs"
    subject = f"{jobs} of the sweep {sweep}" if sweep else jobs
    metrics = {result.metric for result in results if result.metric}
    if len(metrics) != 1:
        return f"{subject}:"
    (metric,) = metrics
    return f"{subject}, by {RANKINGS.get(metric, metric)}:"


def _show_results(results: list["Result"]) -> None:
    """Prints the table, without the columns that are empty or the same for all jobs."""
    metrics = {result.metric for result in results if result.metric}
    has_groups = len({result.group for result in results if result.group}) > 1
    statuses = [result.entry.status for result in results]
    columns = {"rank": [_rank(result, has_groups) for result in results]}
    columns["id"] = [result.id for result in results]
    if len(metrics) > 1:
        columns["metric"] = [result.metric or NOTHING for result in results]
    columns["result"] = [_value(result) for result in results]
    if any(result.metric and result.metric.startswith("eval/") for result in results):
        columns["at step"] = [NOTHING if each.step is None else str(each.step) for each in results]
    if any(status.state != "succeeded" for status in statuses):
        columns["state"] = [f"{job.state} {job.step}/{job.steps}" for job in statuses]
    settings = _setting_columns(results)
    rows = list(zip(*columns.values(), *settings.values(), strict=True))
    best = [index for index, result in enumerate(results) if result.is_best]
    show_table([*columns, *settings], rows, "", foldable=settings, stressed=best)


def _rank(result: "Result", has_groups: bool) -> str:
    if result.rank is None:
        return NOTHING
    if has_groups:
        return f"{result.rank} in group {result.group}"
    return "best" if result.is_best else str(result.rank)


def _value(result: "Result") -> str:
    if result.value is None:
        return NOTHING
    if result.low is None or result.high is None:
        return number(result.value)
    return f"{number(result.value)} [{result.low:.2f}, {result.high:.2f}]"


def _setting_columns(results: list["Result"]) -> dict[str, list[str]]:
    """Returns the cells of the settings that differ, by the titles of their columns."""
    from rollq.workers.tracking.run_name import short_keys

    columns = {
        label: _as_cells([result.settings[key] for result in results])
        for key, label in short_keys(results[0].settings).items()
    }
    if len(columns) <= MAX_SETTING_COLUMNS:
        return columns
    pairs = [[f"{label}={cell}" for cell in cells] for label, cells in columns.items()]
    return {"settings": [" ".join(of_job) for of_job in zip(*pairs, strict=True)]}


def _as_cells(values: list[object]) -> list[str]:
    """Writes one setting's values as briefly as keeps them apart."""
    texts = [_as_text(value) for value in values]
    names = [PurePath(text).name if text.startswith("/") else text for text in texts]
    beginnings = [cut(name, MAX_VALUE_LENGTH) for name in names]
    endings = [cut(text[::-1], MAX_VALUE_LENGTH)[::-1] for text in texts]
    count = len(set(texts))
    return next(cells for cells in (beginnings, endings, texts) if len(set(cells)) == count)


def _as_text(value: object) -> str:
    if value is None:
        return NOTHING
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
