"""The commands that start things on this machine, or look at it."""

from typing import Annotated

import typer

from rollq.cli.shared import (
    Folder,
    Inline,
    NoUi,
    Out,
    Overrides,
    Threads,
    finish_run,
    treat_termination_as_interrupt,
)
from rollq.terminal import results, say


def run(
    job: Annotated[str, typer.Argument(metavar="JOB", help="A YAML file, or example:NAME.")],
    overrides: Overrides = None,
    out: Out = None,
    inline: Inline = False,
    no_ui: NoUi = False,
    threads: Threads = None,
) -> None:
    """Train one job, with a private Redis, Celery workers and the MLflow UI."""
    from rollq import local

    treat_termination_as_interrupt()
    status = local.run(job, overrides or (), out=out, inline=inline, ui=not no_ui, threads=threads)
    finish_run(status, out)


def up(no_ui: NoUi = False, threads: Threads = None) -> None:
    """Keep the same processes running as a queue for `rollq submit`, until Ctrl-C."""
    from rollq.up import serve_queue

    treat_termination_as_interrupt()
    serve_queue(not no_ui, threads)


def init(
    example: Annotated[str, typer.Argument(metavar="EXAMPLE", help="Such as arithmetic.")],
    folder: Folder,
) -> None:
    """Copy an example into a folder, to edit it."""
    from rollq.examples import copy_example

    say(f"Edit it, then: rollq run {copy_example(example, folder)}")


def ui(
    job_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Link to this job.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="By default 5000.")] = None,
) -> None:
    """Serve the MLflow UI for the jobs of this machine, until Ctrl-C."""
    from rollq.ui import serve_ui

    treat_termination_as_interrupt()
    serve_ui(job_id, port)


def doctor() -> None:
    """Test Redis, the store, MLflow and the workers, and say what to change."""
    from rollq.doctor import examine
    from rollq.workers.settings import Settings

    colours, levels = {"ok": "", "warning": "yellow", "problem": "red"}, set()
    for level, part, text in examine(Settings.from_environment()):
        say(f"{level:<9}{part:<10}{text}", colours[level], results)
        levels.add(level)
    raise typer.Exit(int("problem" in levels))


COMMANDS = (run, up, init, ui, doctor)
