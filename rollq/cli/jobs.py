"""The commands that submit, show and control jobs."""

import datetime
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rollq.cli.results import export
from rollq.cli.shared import (
    AsJson,
    Inline,
    JobId,
    NoUi,
    Out,
    Overrides,
    Threads,
    Wait,
    exit_unless_succeeded,
    finish_run,
    print_json,
    treat_termination_as_interrupt,
)
from rollq.cli.terminal import show_status, show_table
from rollq.local.console import results, say
from rollq.local.progress import ProgressDisplay
from rollq.schemas.errors import InputError

if TYPE_CHECKING:
    from rollq.api.client import Client
    from rollq.api.status import JobStatus


def submit(
    job: Annotated[
        str | None, typer.Argument(metavar="JOB", help="A YAML file, or example:NAME.")
    ] = None,
    overrides: Overrides = None,
    priority: Annotated[int, typer.Option(help="From -100 to 100. Higher goes first.")] = 0,
    branch_from: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="ID@STEP", help="Branch from a checkpoint. JOB is then optional."
        ),
    ] = None,
    wait: Wait = False,
) -> None:
    """Check a job, enqueue it, and print its id."""
    overrides = overrides or []
    if branch_from and job and "=" in job and not Path(job).exists():
        overrides = [job, *overrides]
        job = None
    client = _client()
    job_id = client.submit(job, overrides, priority=priority, branch_from=branch_from)
    say(job_id, console=results)
    if wait:
        exit_unless_succeeded(_watch(client, job_id))
    else:
        for warning in client.status(job_id).warnings:
            say(f"warning: {warning}", "yellow")


def jobs(as_json: AsJson = False) -> None:
    """List every job, oldest first."""
    statuses = _client().jobs()
    if as_json:
        print_json(statuses)
        return
    rows = [
        (
            s.id,
            s.state,
            f"{s.step}/{s.steps}",
            s.priority,
            _clock(s.submitted_at),
            s.waiting or s.error,
        )
        for s in statuses
    ]
    show_table(("id", "state", "step", "priority", "submitted", "note"), rows, "There are no jobs.")


def status(
    job_id: JobId,
    watch: Annotated[bool, typer.Option("--watch", help="Show progress until it ends.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a job's state, progress, error and warnings, and why it waits."""
    client = _client()
    found = _watch(client, job_id) if watch else client.status(job_id)
    (print_json if as_json else show_status)(found)


def logs(
    job_id: JobId,
    steps: Annotated[int, typer.Option(min=0, help="How many of the latest steps to show.")] = 100,
) -> None:
    """Show what has happened to a job, on any worker."""
    for line in _client().logs(job_id, steps):
        say(f"{_clock(line.time)}  {line.text}", console=results)


def pause(job_id: JobId) -> None:
    """Stop a job at a checkpoint, and free its workers."""
    _say_state(_client().pause(job_id))


def resume(
    job_id: JobId,
    length: Annotated[
        str | None, typer.Argument(metavar="[train.steps=N]", help="The same as --steps.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Make it this long in all.")] = None,
    wait: Wait = False,
    out: Out = None,
    inline: Inline = False,
    no_ui: NoUi = False,
    threads: Threads = None,
    force: Annotated[
        bool, typer.Option("--force", help="The queue or `rollq run` that had it is gone.")
    ] = False,
) -> None:
    """Go on with a job where it stopped: in the queue if there is one, else here."""
    from rollq.local import one_job
    from rollq.workers.lifecycle.export import check_target
    from rollq.workers.settings import Settings

    if length:
        number = length.removeprefix("train.steps=")
        if not number.isdecimal():
            raise InputError(
                f"{length}: only train.steps can change when a job is resumed. For anything "
                f"else, branch: rollq submit --from {job_id}@STEP {length}"
            )
        steps = int(number)
    if inline or not Settings.from_environment().redis_url:
        treat_termination_as_interrupt()
        options = {"inline": inline, "ui": not no_ui, "force": force}
        finish_run(one_job.resume(job_id, steps, out=out, threads=threads, **options), out)
        return
    if out:
        check_target(out)
    client = _client()
    _say_state(client.resume(job_id, steps, force=force))
    if wait or out:
        exit_unless_succeeded(_watch(client, job_id))
    if out:
        export(job_id, out)


def cancel(job_id: JobId) -> None:
    """Stop a job at once. It can still be resumed or exported."""
    _say_state(_client().cancel(job_id))


def rm(job_id: JobId) -> None:
    """Delete a job that is not active, with its weights and rollouts. Its MLflow run stays."""
    _client().remove(job_id)
    say(f"Removed {job_id}.")


COMMANDS = (submit, jobs, status, logs, pause, resume, cancel, rm)


def _client() -> "Client":
    from rollq.api.client import Client

    return Client()


def _watch(client: "Client", job_id: str) -> "JobStatus":
    from rollq.workers.faults import Outage

    found = client.status(job_id)
    with ProgressDisplay() as display:
        while True:
            display.show(found)
            if not (found.is_active or found.worker):
                return found
            if found.waiting:
                display.say_once(f"waiting: {found.waiting}")
            time.sleep(0.5)
            try:
                found = client.status(job_id)
            except Outage as error:
                display.say_once(f"waiting: {error}", "yellow")


def _say_state(found: "JobStatus") -> None:
    say(f"{found.id} is {found.state}, at step {found.step} of {found.steps}.")


def _clock(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M:%S")
