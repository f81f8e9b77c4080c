"""The commands that give a job's results."""

from typing import Annotated

import typer

from rollq.cli.shared import AsJson, Folder, JobId, print_json
from rollq.local.console import say
from rollq.schemas.errors import InputError


def rollouts(
    job_id: JobId,
    step: Annotated[int | None, typer.Option(min=0, help="By default the latest.")] = None,
    best: Annotated[bool, typer.Option("--best", help="Highest mean reward first.")] = False,
    worst: Annotated[bool, typer.Option("--worst", help="Lowest mean reward first.")] = False,
    groups: Annotated[int, typer.Option(min=1, help="How many groups to show.")] = 3,
    evaluation: Annotated[bool, typer.Option("--eval", help="Those of the evaluation.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a step's prompts, each with its responses and their scores."""
    from rollq.api.client import Client
    from rollq.cli.reading import groups_of, show_group

    if best and worst:
        raise InputError("--best and --worst are two orders. Choose one.")
    table = Client().rollouts(job_id, step, evaluation=evaluation)
    found = groups_of(table, "best" if best else "worst" if worst else None)
    if as_json:
        print_json(found[:groups])
        return
    for group in found[:groups]:
        show_group(group)
    if len(found) > groups:
        say(f"These are {groups} of {len(found)} groups. --groups shows more.")


def export(
    job_id: JobId,
    folder: Folder,
    step: Annotated[
        int | None, typer.Option(min=1, help="A kept step, in place of the last.")
    ] = None,
    best: Annotated[
        bool, typer.Option("--best", help="The step with the highest eval/reward_mean.")
    ] = False,
    adapter_only: Annotated[
        bool, typer.Option("--adapter-only", help="Of a LoRA job, skip the merged model.")
    ] = False,
) -> None:
    """Write a job's model, rollouts, metrics and job file to a folder."""
    from rollq.api.client import Client

    if best and step is not None:
        raise InputError("--best and --step each name a step. Choose one.")
    last = Client().export(job_id, folder, step="best" if best else step, adapter_only=adapter_only)
    for part in ("model", "adapter"):
        if (folder / part).exists():
            say(f"The {part} of step {last} is in {folder / part}")


COMMANDS = (rollouts, export)
