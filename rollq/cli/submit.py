"""The command that adds jobs to the queue."""

from pathlib import Path
from typing import Annotated

import typer

from rollq.cli.shared import (
    NoTrials,
    Overrides,
    Wait,
    exit_unless_succeeded,
    new_client,
    treat_termination_as_interrupt,
    watch_job,
)
from rollq.local.console import results, say


def submit(
    job: Annotated[
        str | None,
        typer.Argument(
            metavar="JOB",
            help="The job file, in YAML or JSON, or example:NAME for a built-in example. With "
            "--from it defaults to the job that is branched from.",
        ),
    ] = None,
    overrides: Overrides = None,
    priority: Annotated[
        int,
        typer.Option(
            help="The job's priority in the queue, from -100 to 100. A higher one starts first, "
            "and may take a lower one's worker."
        ),
    ] = 0,
    branch_from: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="ID@STEP",
            help="Start the new job as a branch of job ID, from its checkpoint at STEP, or "
            "from its best step with ID@best. JOB is then optional.",
        ),
    ] = None,
    wait: Wait = False,
    no_trials: NoTrials = False,
) -> None:
    """Check a job, add it to the queue, and print its id."""
    overrides = overrides or []
    if branch_from and job and "=" in job and not Path(job).exists():
        # JOB was left out, so the first override landed in its place.
        overrides = [job, *overrides]
        job = None
    treat_termination_as_interrupt()
    client = new_client()
    job_id = client.submit(
        job, overrides, priority=priority, branch_from=branch_from, trials=not no_trials
    )
    say(job_id, console=results)
    if wait:
        exit_unless_succeeded(watch_job(client, job_id))
    else:
        submitted = client.status(job_id)
        for warning in submitted.warnings:
            say(f"warning: {warning}", "yellow")
        if submitted.source_job and submitted.waiting:
            say(f"waiting: {submitted.waiting}")
