"""The commands that start things on this machine, or look at it."""

from typing import Annotated

import typer

from rollq.cli.shared import (
    AsJson,
    Folder,
    Inline,
    NoUi,
    Out,
    Overrides,
    Threads,
    finish_run,
    print_json,
    treat_termination_as_interrupt,
)
from rollq.local.console import results, say
from rollq.schemas.errors import InputError

JobFile = Annotated[str, typer.Argument(metavar="JOB", help="A YAML file, or example:NAME.")]


def run(
    job: JobFile,
    overrides: Overrides = None,
    out: Out = None,
    inline: Inline = False,
    no_ui: NoUi = False,
    threads: Threads = None,
) -> None:
    """Train one job, with a private Redis, Celery workers and the MLflow UI."""
    from rollq.local import one_job

    treat_termination_as_interrupt()
    status = one_job.run(
        job, overrides or (), out=out, inline=inline, ui=not no_ui, threads=threads
    )
    finish_run(status, out)


def check(
    job: JobFile,
    overrides: Overrides = None,
    no_trials: Annotated[
        bool, typer.Option("--no-trials", help="Call no reward, and load no reward model.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show a job's prompts, trial scores, memory and doubtful settings, without training."""
    from rollq.cli.check import show_survey
    from rollq.examples import job_file
    from rollq.schemas.job_file import load_job

    loaded = load_job(job_file(job), overrides or ())
    # Only now, as torch takes seconds and a misspelt key should not.
    from rollq.pipeline.preflight.dry_run.survey import survey

    found = survey(loaded, call_rewards=not no_trials)
    (print_json if as_json else show_survey)(found)
    for reward in found.rewards:
        if reward.trials and all(trial.error for trial in reward.trials):
            raise InputError(f"reward '{reward.name}' failed on every trial. Fix it first.")
    say("The job can run.", "bold green")


def up(
    no_ui: NoUi = False,
    threads: Threads = None,
    gpus_per_sampler: Annotated[
        int, typer.Option(min=1, help="The largest tensor_parallel_size that jobs will have.")
    ] = 1,
) -> None:
    """Keep the same processes running as a queue for `rollq submit`, until Ctrl-C."""
    from rollq.local.up import serve_queue

    treat_termination_as_interrupt()
    serve_queue(not no_ui, threads, gpus_per_sampler)


def init(
    example: Annotated[str, typer.Argument(metavar="EXAMPLE", help="Such as arithmetic.")],
    folder: Folder,
) -> None:
    """Copy an example into a folder, to edit it."""
    from rollq.examples import copy_example

    say(f"Edit it, then: rollq run {copy_example(example, folder)}")


def schema() -> None:
    """Print the JSON Schema of a job file, for an editor."""
    from rollq.schemas.json_schema import job_schema

    print(job_schema(), end="")


def ui(
    job_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Link to this job.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="By default 5000.")] = None,
) -> None:
    """Serve the MLflow UI for the jobs of this machine, until Ctrl-C."""
    from rollq.local.ui import serve_ui

    treat_termination_as_interrupt()
    serve_ui(job_id, port)


def doctor() -> None:
    """Test Redis, the store, MLflow and the workers, and say what to change."""
    from rollq.cli.doctor import examine
    from rollq.workers.settings import Settings

    colours, levels = {"ok": "", "warning": "yellow", "problem": "red"}, set()
    for level, part, text in examine(Settings.from_environment()):
        say(f"{level:<9}{part:<10}{text}", colours[level], results)
        levels.add(level)
    raise typer.Exit(int("problem" in levels))


COMMANDS = (run, check, up, init, schema, ui, doctor)
