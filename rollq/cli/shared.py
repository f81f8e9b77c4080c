"""The arguments and endings that several commands have."""

import dataclasses
import json
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rollq.cli.completion import job_ids, override_keys
from rollq.local.console import say
from rollq.schemas.errors import RollqError

if TYPE_CHECKING:
    from rollq.api.status import JobStatus

Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Such as train.steps=10.", autocompletion=override_keys
    ),
]
JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id.", autocompletion=job_ids)]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write.")]
Threads = Annotated[
    int | None, typer.Option(min=1, help="CPU threads for the model. By default, one a core.")
]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="Export the result here.")]
Inline = Annotated[bool, typer.Option("--inline", help="Run the stages in this process.")]
NoUi = Annotated[bool, typer.Option("--no-ui", help="Log to MLflow, but start no UI.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Wait = Annotated[bool, typer.Option("--wait", help="Show progress until it ends.")]


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=dataclasses.asdict))


def exit_unless_succeeded(status: "JobStatus") -> None:
    if status.state != "succeeded":
        hint = f"To go on from step {status.step}: rollq resume {status.id}"
        lines = [f"{status.id} {status.state}. {status.error or ''}".strip()]
        raise RollqError("\n".join(lines + [hint] * ("rollq resume" not in lines[0])))


def finish_run(status: "JobStatus", out: Path | None) -> None:
    exit_unless_succeeded(status)
    say(f"Done. The model is in {out / 'model'}" if out else "Done.", "bold green")
    say(f"To see the charts: rollq ui {status.id}")
    if not out:
        say(f"To get the model:  rollq export {status.id} DIR")


def treat_termination_as_interrupt() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        # Under nohup SIGHUP is ignored, and must stay so.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
