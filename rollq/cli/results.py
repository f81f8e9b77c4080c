"""The commands that give a job's results."""

from pathlib import Path
from typing import Annotated

import typer

from rollq.cli.compare import compare
from rollq.cli.shared import AsJson, JobId, print_json, treat_termination_as_interrupt
from rollq.local.console import say
from rollq.schemas.errors import InputError


def rollouts(
    job_id: JobId,
    step: Annotated[
        int | None,
        typer.Option(min=0, help="The step whose rollouts to show. By default the latest."),
    ] = None,
    best: Annotated[
        bool, typer.Option("--best", help="Show the groups with the highest mean reward first.")
    ] = False,
    worst: Annotated[
        bool, typer.Option("--worst", help="Show the groups with the lowest mean reward first.")
    ] = False,
    groups: Annotated[
        int,
        typer.Option(
            min=1, help="How many groups to show. A group is one prompt with its responses."
        ),
    ] = 3,
    evaluation: Annotated[
        bool,
        typer.Option(
            "--eval",
            help="Show the rollouts of an evaluation on held-out prompts, in place of a training "
            "step's.",
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the prompts of one step of a job, each with its responses and their scores."""
    from rollq.api.lookup import Lookup
    from rollq.cli.rollouts import Order, read_groups, show_group
    from rollq.workers.settings import Settings

    if best and worst:
        raise InputError("--best and --worst are two orders. Choose one.")
    order: Order = None
    if best:
        order = "best"
    elif worst:
        order = "worst"
    found = Lookup(Settings.from_environment()).find(job_id, needs_redis=False)
    record = found.evaluation_record(step) if evaluation else found.step_record(step)
    with found.job_store.open_rollouts(record, in_part=True) as file:
        chosen, total = read_groups(file, order, groups, every_column=as_json)
    if as_json:
        print_json(chosen)
        return
    for group in chosen:
        show_group(group)
    if total > groups:
        say(f"These are {groups} of {total} groups. --groups shows more.")


def export(
    job_id: JobId,
    folder: Annotated[
        Path | None,
        typer.Argument(
            metavar="DIR", help="The folder to export the job to. --push-to-hub needs none."
        ),
    ] = None,
    step: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The step to export, in place of the last: one that has a checkpoint or the best "
            "evaluation.",
        ),
    ] = None,
    best: Annotated[
        bool,
        typer.Option(
            "--best",
            help="Export the step with the best evaluation, in place of the last.",
        ),
    ] = False,
    adapter_only: Annotated[
        bool,
        typer.Option(
            "--adapter-only", help="For a LoRA job, export the adapter without the merged model."
        ),
    ] = False,
    push_to_hub: Annotated[
        str | None,
        typer.Option(
            metavar="REPO",
            help="Upload the model with its tokenizer and card, but no rollouts, to this "
            "repository on the Hugging Face hub, which is created if need be.",
        ),
    ] = None,
    public: Annotated[
        bool,
        typer.Option(
            "--public",
            help="Make the repository of --push-to-hub public. By default it is private.",
        ),
    ] = False,
) -> None:
    """Write a job's trained model, rollouts, metrics and job file to a folder, or publish it."""
    from rollq.api.lookup import Lookup
    from rollq.api.results import exporting
    from rollq.workers.settings import Settings

    if best and step is not None:
        raise InputError("--best and --step each name a step. Choose one.")
    treat_termination_as_interrupt()
    exported = exporting.export(
        Lookup(Settings.from_environment()),
        job_id,
        folder,
        step="best" if best else step,
        adapter_only=adapter_only,
        push_to_hub=push_to_hub,
        public=public,
    )
    for part in ("model", "adapter"):
        if folder and (folder / part).exists():
            say(f"The {part} of step {exported.step} is in {folder / part}")
    if exported.url:
        part = "adapter" if adapter_only else "model"
        visibility = "public" if public else "private"
        say(f"The {part} of step {exported.step} is on the hub, as {visibility}: {exported.url}")


COMMANDS = (compare, rollouts, export)
