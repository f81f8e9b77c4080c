"""The command that adds jobs to the queue."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rollq.cli.completion import override_keys
from rollq.cli.shared import (
    NoTrials,
    Overrides,
    Wait,
    exit_unless_succeeded,
    new_client,
    raise_all,
    treat_termination_as_interrupt,
)
from rollq.local.console import results, say
from rollq.local.progress import WATCH_POLL_SECONDS, watch_job
from rollq.schemas.errors import RollqError

if TYPE_CHECKING:
    from rollq.api.client import Client
    from rollq.api.status import JobStatus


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
    sweep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B",
            help="Submit a job for each of a key's values, such as train.learning_rate=1e-5,2e-5. "
            "Repeat the option to get a job for each combination of several keys.",
            autocompletion=override_keys,
        ),
    ] = None,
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
    if sweep:
        job_ids = _submit_sweep(job, sweep, overrides, priority, branch_from, not no_trials)
        for each_id in job_ids:
            say(each_id, console=results)
        _say_link(client, job_ids)
        _say_what_to_know([client.status(each_id) for each_id in job_ids])
        if wait:
            _wait_for_all(client, job_ids)
        return
    job_id = client.submit(
        job, overrides, priority=priority, branch_from=branch_from, trials=not no_trials
    )
    say(job_id, console=results)
    _say_link(client, [job_id])
    if wait:
        exit_unless_succeeded(watch_job(client, job_id))
    else:
        _say_what_to_know([client.status(job_id)])


def _submit_sweep(
    job: str | None,
    arguments: list[str],
    overrides: list[str],
    priority: int,
    branch_from: str | None,
    trials: bool,
) -> list[str]:
    from rollq.api.combinations import parse_sweep
    from rollq.api.job_source import reading_if_any
    from rollq.api.lookup import Lookup
    from rollq.api.submitting import submit_sweep
    from rollq.workers.settings import Settings

    sweep = parse_sweep(arguments, overrides)
    lookup = Lookup(Settings.from_environment())
    with reading_if_any(job) as load:
        return submit_sweep(
            lookup,
            load,
            sweep,
            overrides,
            priority=priority,
            branch_from=branch_from,
            trials=trials,
        )


def _say_link(client: "Client", job_ids: Sequence[str]) -> None:
    link = client.link(*job_ids)
    if link:
        say(f"charts: {link}")


def _say_what_to_know(submitted: Sequence["JobStatus"]) -> None:
    """Shows each warning and each wait once, with the ids of its jobs unless all have it."""
    ids_by_line: dict[tuple[str, str], list[str]] = {}
    for status in submitted:
        lines = [("warning", warning) for warning in status.warnings]
        if status.source_job and status.waiting:
            lines.append(("waiting", status.waiting))
        for line in dict.fromkeys(lines):
            ids_by_line.setdefault(line, []).append(status.id)
    for (kind, text), ids in ids_by_line.items():
        whose = "" if len(ids) == len(submitted) else f" ({', '.join(ids)})"
        say(f"{kind}: {text}{whose}", "yellow" if kind == "warning" else "")


def _wait_for_all(client: "Client", job_ids: Sequence[str]) -> None:
    """Says how each job ends or pauses, and then raises an error for each that did not succeed."""
    from rollq.workers.faults import Outage

    errors: list[RollqError] = []
    pending = list(job_ids)
    said: set[str] = set()

    def say_once(text: str) -> None:
        if text not in said:
            said.add(text)
            say(text)

    while pending:
        time.sleep(WATCH_POLL_SECONDS)
        for job_id in list(pending):
            try:
                status = client.status(job_id)
                if status.is_active or status.worker:
                    # The later jobs wait for the first.
                    if status.waiting and job_id == pending[0]:
                        say_once(f"waiting: {status.waiting}")
                    continue
                say(f"{job_id} {status.state} at step {status.step} of {status.steps}.")
                exit_unless_succeeded(status)
            except Outage as error:
                say_once(f"waiting: {error}")
                break
            except RollqError as error:
                errors.append(error)
            pending.remove(job_id)
    raise_all(errors)
