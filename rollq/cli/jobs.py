"""The commands that show and control jobs."""

from typing import TYPE_CHECKING, Annotated

import typer

from rollq.cli.completion import job_ids
from rollq.cli.listing import jobs
from rollq.cli.results import export
from rollq.cli.shared import (
    AsJson,
    Inline,
    JobId,
    NoUi,
    Out,
    Threads,
    Wait,
    exit_unless_succeeded,
    finish_run,
    new_client,
    print_json,
    raise_all,
    treat_termination_as_interrupt,
)
from rollq.cli.terminal import clock, shorten_repeats, show_status
from rollq.local.console import results, say
from rollq.local.progress import watch_job
from rollq.schemas.errors import InputError, RollqError

if TYPE_CHECKING:
    from rollq.api.status import JobStatus


def status(
    job_id: JobId,
    watch: Annotated[
        bool,
        typer.Option(
            "--watch", help="Show the job's progress until it ends or pauses, and then its status."
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show a job's state, progress, error and warnings, and why it waits."""
    client = new_client()
    found = client.status(job_id)
    if watch:
        found = watch_job(client, found.id)
    if as_json:
        print_json(found)
    else:
        show_status(found, client.link(found.id))


def logs(
    job_id: JobId,
    steps: Annotated[
        int, typer.Option(min=0, help="How many of the job's latest steps to show a line for.")
    ] = 100,
) -> None:
    """Show a job's events, steps and evaluations, from every worker that it ran on."""
    lines = new_client().logs(job_id, steps)
    texts = shorten_repeats(line.text for line in lines)
    for line, text in zip(lines, texts, strict=True):
        say(f"{clock(line.time)}  {text}", console=results)


def pause(job_id: JobId) -> None:
    """Pause a job at a checkpoint, and free its workers. `rollq resume` continues it."""
    _say_state(new_client().pause(job_id))


def resume(
    job_id: JobId,
    length: Annotated[
        str | None,
        typer.Argument(
            metavar="[train.steps=N]",
            help="The job's new total number of steps, written as an override. It does what "
            "--steps does.",
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1, help="Extend the job to this many steps in all, counting those that are done."
        ),
    ] = None,
    wait: Wait = False,
    out: Out = None,
    inline: Inline = False,
    no_ui: NoUi = False,
    threads: Threads = None,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Resume the job although another queue, or a `rollq run` on another machine, "
            "seems to have it. Use it only if that one is gone.",
        ),
    ] = False,
) -> None:
    """Continue a job from where it stopped: in the queue if there is one, else on this machine."""
    from rollq.api.lookup import Lookup
    from rollq.local import one_job
    from rollq.workers.lifecycle.export import check_target
    from rollq.workers.settings import Settings

    if length:
        steps = _steps_in(length, job_id)
    settings = Settings.from_environment()
    job_id = Lookup(settings).resolve(job_id)
    if inline or not settings.redis_url:
        treat_termination_as_interrupt()
        ended = one_job.resume(
            job_id, steps, out=out, inline=inline, ui=not no_ui, threads=threads, force=force
        )
        finish_run(ended, out)
        return
    if out:
        check_target(out)
    client = new_client()
    _say_state(client.resume(job_id, steps, force=force))
    if wait or out:
        exit_unless_succeeded(watch_job(client, job_id))
    if out:
        export(job_id, out)


def cancel(job_id: JobId) -> None:
    """Cancel a job at once. It can still be resumed or exported."""
    _say_state(new_client().cancel(job_id))


def priority(
    job_id: JobId,
    number: Annotated[
        int,
        typer.Argument(
            metavar="N",
            help="The job's new priority, from -100 to 100. A higher one starts first, and may "
            "take a lower one's worker.",
        ),
    ],
) -> None:
    """Change the priority of a job in the queue, whether it waits or runs."""
    changed = new_client().set_priority(job_id, number)
    say(f"{changed.id} is {changed.state}, with priority {changed.priority}.")


def rm(
    job_id: Annotated[
        list[str],
        typer.Argument(
            metavar="ID...",
            help="The ids of the jobs, as `rollq jobs` lists them. The last four characters of "
            "each may be left out.",
            autocompletion=job_ids,
        ),
    ],
    force: Annotated[
        bool,
        typer.Option("--force", help="Delete a job even if MLflow does not have all of it yet."),
    ] = False,
) -> None:
    """Delete stopped jobs, with their weights and rollouts. Their MLflow runs stay."""
    client = new_client()
    errors: list[RollqError] = []
    for each_id in dict.fromkeys(job_id):
        try:
            say(f"Removed {client.remove(each_id, force=force)}.")
        except RollqError as error:
            errors.append(error)
    raise_all(errors)


COMMANDS = (jobs, status, logs, pause, resume, cancel, priority, rm)


def _steps_in(override: str, job_id: str) -> int:
    """Returns N of `train.steps=N`, the only override that a resumed job takes."""
    number = override.removeprefix("train.steps=")
    if not number.isdecimal():
        raise InputError(
            f"{override}: only train.steps can change when a job is resumed. For anything "
            f"else, branch: rollq submit --from {job_id}@STEP {override}"
        )
    return int(number)


def _say_state(found: "JobStatus") -> None:
    say(f"{found.id} is {found.state}, at step {found.step} of {found.steps}.")
