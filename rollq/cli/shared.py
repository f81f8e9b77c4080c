"""The arguments, options and last steps that several commands share."""

import dataclasses
import json
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rollq.cli.completion import job_ids, override_keys
from rollq.local.console import say
from rollq.local.progress import how_it_stopped
from rollq.schemas.errors import RollqError

if TYPE_CHECKING:
    from rollq.api.client import Client
    from rollq.api.status import JobStatus


Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...",
        help="Overrides of the job file's keys, such as train.steps=10 or rewards.0.weight=0.5.",
        autocompletion=override_keys,
    ),
]
JobId = Annotated[
    str,
    typer.Argument(
        metavar="ID",
        help="The job's id, as `rollq jobs` lists it, or a start of it that no other has.",
        autocompletion=job_ids,
    ),
]
Threads = Annotated[
    int | None,
    typer.Option(
        min=1,
        help="The number of CPU threads that run the model. By default one for each core, "
        "which workers that rollq places on several GPUs share out.",
    ),
]
Out = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        help="Export the trained model, rollouts and metrics to this folder when the job succeeds.",
    ),
]
NoTrials = Annotated[
    bool,
    typer.Option(
        "--no-trials",
        help="Do not try the rewards on made-up responses, so that no reward is called and no "
        "reward model is loaded to check the job.",
    ),
]
Inline = Annotated[
    bool,
    typer.Option(
        "--inline",
        help="Run every stage in this process, without Redis or Celery workers, as for a debugger.",
    ),
]
NoUi = Annotated[
    bool,
    typer.Option("--no-ui", help="Do not start the MLflow UI. Metrics are still logged to MLflow."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON, for scripts.")]
Wait = Annotated[
    bool,
    typer.Option(
        "--wait",
        help="Show the queued job's progress until it ends or pauses, and exit with 1 unless "
        "it succeeded.",
    ),
]


def new_client() -> "Client":
    from rollq.api.client import Client

    return Client()


def print_json(value: Any) -> None:
    """Prints the output of `--json`. A dataclass becomes an object, with its fields as keys."""
    print(json.dumps(value, indent=2, default=dataclasses.asdict))


def exit_unless_succeeded(status: "JobStatus") -> None:
    """Raises the error that ends the command, with a way to go on, unless the job succeeded."""
    if status.state != "succeeded":
        raise RollqError(how_it_stopped(status))


def raise_all(errors: Sequence[RollqError]) -> None:
    """Shows the errors of a command that went on after each, and ends it with the last."""
    for error in errors[:-1]:
        say(f"error: {error}", "red")
    if errors:
        raise errors[-1]


def finish_run(status: "JobStatus", out: Path | None) -> None:
    """Says how a job that ran on this machine ended, and where its results are."""
    if status.state != "succeeded":
        raise typer.Exit(1)  # The run has said why.
    say(f"Done. The model is in {out / 'model'}" if out and status.steps else "Done.", "bold green")
    say(f"To see the charts: rollq ui {status.id}")
    if status.steps and not out:
        say(f"To get the model:  rollq export {status.id} DIR")


def treat_termination_as_interrupt() -> None:
    """Makes SIGTERM and SIGHUP act as Ctrl-C does, so that a command stops what it started."""
    handlers = {signal.SIGTERM: signal.default_int_handler, signal.SIGHUP: _interrupt_once}
    for number, handler in handlers.items():
        # Under nohup SIGHUP is ignored, and must stay so.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, handler)


def _interrupt_once(number: int, frame: object) -> None:
    """Acts as one Ctrl-C, although a closed terminal's SIGHUP comes from shell and kernel."""
    signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt
