"""`rollq jobs`: lists jobs, with what sets each apart and how it is doing."""

import dataclasses
import datetime
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from rollq.api.summaries import number
from rollq.cli.shared import AsJson, new_client, print_json
from rollq.cli.terminal import NOTHING, clock, show_table, terminal_width
from rollq.local.console import say
from rollq.schemas.errors import InputError

if TYPE_CHECKING:
    from rollq.api.client import Client
    from rollq.api.status import JobStatus

# A terminal that is narrower gets fewer and shorter columns.
WIDE = 150


def jobs(
    as_json: AsJson = False,
    sizes: Annotated[
        bool,
        typer.Option(
            "--sizes", help="Also show the room that each job takes, which walks the whole store."
        ),
    ] = False,
    state: Annotated[
        list[str] | None,
        typer.Option(
            metavar="STATE",
            help="List only jobs in this state: queued, running, paused, succeeded, failed or "
            "cancelled. It can be given several times.",
        ),
    ] = None,
    owner: Annotated[
        str | None, typer.Option(metavar="USER", help="List only jobs that this user submitted.")
    ] = None,
    mine: Annotated[
        bool, typer.Option("--mine", help="List only jobs that you submitted.")
    ] = False,
    name: Annotated[
        str | None,
        typer.Option(
            metavar="PATTERN", help="List only jobs of this name, in which * is any text."
        ),
    ] = None,
    sweep: Annotated[
        str | None, typer.Option(metavar="ID", help="List only the jobs of this sweep.")
    ] = None,
    last: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="List only the N latest jobs that pass the filters."),
    ] = None,
) -> None:
    """List jobs with their state, progress, results and overrides, oldest first."""
    client = new_client()
    statuses = client.jobs(state=state, owner=owner, mine=mine, name=name, sweep=sweep, last=last)
    is_filtered = any([state, owner, mine, name, sweep])
    if_empty = "No job passes these filters." if is_filtered else "There are no jobs."
    if sizes:
        _show_sizes(client, statuses, if_empty, as_json=as_json)
    elif as_json:
        print_json(statuses)
    else:
        _show_jobs(statuses, if_empty)


def _show_jobs(statuses: list["JobStatus"], if_empty: str) -> None:
    """Prints every column for a script, and for a narrow terminal those that tell jobs apart."""
    from rollq.workers.settings import this_user
    from rollq.workers.tracking.run_name import short_overrides

    is_narrow = (terminal_width() or WIDE) < WIDE
    shared = _shared_overrides(statuses) if is_narrow else []
    own_overrides = [[text for text in job.overrides if text not in shared] for job in statuses]
    columns: dict[str, list[str]] = {
        "id": [job.id for job in statuses],
        "state": [job.state for job in statuses],
        "step": [f"{job.step}/{job.steps}" for job in statuses],
        "priority": [str(job.priority) for job in statuses],
        "submitted": [clock(job.submitted_at) for job in statuses],
        "owner": [job.owner or NOTHING for job in statuses],
        "reward": [_latest_reward(job) for job in statuses],
        "best eval": [_best_evaluation(job) for job in statuses],
        "overrides": list(map(short_overrides, own_overrides)),
        "note": [job.waiting or job.error or _subject(job) for job in statuses],
    }
    if is_narrow:
        columns["submitted"] = [_short_clock(job.submitted_at) for job in statuses]
        telling_nothing = {"priority": {"0"}, "owner": {this_user(), NOTHING}}
        for title, cells in list(columns.items()):
            if statuses and set(cells) <= telling_nothing.get(title, {"", NOTHING}):
                del columns[title]
    rows = list(zip(*columns.values(), strict=True))
    show_table(list(columns), rows, if_empty, foldable=("overrides", "note"))
    if short_overrides(shared):
        say(f"All have {short_overrides(shared)}")


def _shared_overrides(statuses: list["JobStatus"]) -> list[str]:
    """Returns the overrides that each of several jobs has."""
    if len(statuses) < 2:
        return []
    first, *others = statuses
    return [text for text in first.overrides if all(text in job.overrides for job in others)]


def _subject(job: "JobStatus") -> str:
    """Names the step of another job that a job without steps evaluates."""
    return f"evaluates {job.parent}" if job.parent and not job.steps else ""


def _latest_reward(job: "JobStatus") -> str:
    reward = job.metrics.get("reward/mean")
    return NOTHING if reward is None else number(reward)


def _best_evaluation(job: "JobStatus") -> str:
    """Writes the value of a job's best evaluation, with its metric's name unless it is a reward."""
    from rollq.schemas.job import REWARD_RANKING

    if job.best_value is None:
        return NOTHING
    if job.ranking_metric == REWARD_RANKING:
        return number(job.best_value)
    return f"{job.ranking_metric.removeprefix('eval/')}={number(job.best_value)}"


def _short_clock(seconds: float) -> str:
    """Formats seconds since 1970 as the time of day if they are today's, and else as the date."""
    moment = datetime.datetime.fromtimestamp(seconds)
    return moment.strftime("%H:%M" if moment.date() == datetime.date.today() else "%Y-%m-%d")


def _show_sizes(
    client: "Client", statuses: list["JobStatus"], if_empty: str, *, as_json: bool
) -> None:
    """Prints the jobs with the room that each takes in the store."""
    from rollq.pipeline.system.parallel import in_parallel

    def size_of(job: "JobStatus") -> int:
        try:
            return client.size(job.id)
        except InputError:
            return 0  # It has just been removed.

    sizes = in_parallel(size_of, statuses)
    sized = list(zip(statuses, sizes, strict=True))
    if as_json:
        print_json([dataclasses.asdict(job) | {"bytes": size} for job, size in sized])
        return
    rows = [
        (job.id, job.state, f"{job.step}/{job.steps}", clock(job.submitted_at), decimal(size))
        for job, size in sized
    ]
    show_table(("id", "state", "step", "submitted", "size"), rows, if_empty)
    if rows:
        say(f"Together they take {decimal(sum(sizes))}.")
