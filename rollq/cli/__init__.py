"""The `rollq` command. Each command imports what it needs, so that `--help` is instant."""

import io
import sys
from typing import Annotated

import typer

import rollq
from rollq.cli import jobs, machine, operating, results, submit, sync, workers
from rollq.local.console import say
from rollq.pipeline.system.allocators import tune_allocators
from rollq.schemas.errors import InputError, RollqError

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2

# The commands, under the heading that `--help` gives them.
PANELS = {
    "On this machine": machine.COMMANDS,
    "Jobs": (submit.submit, *jobs.COMMANDS),
    "Results": (*results.COMMANDS, sync.sync),
    "Operating a pool": operating.COMMANDS,
}
# Without this, a negative number would be taken for an option.
CONTEXT_SETTINGS: dict[object, dict[str, bool]] = {jobs.priority: {"ignore_unknown_options": True}}
# The commands whose functions have other names, as these are Python's own.
NAMES: dict[object, str] = {machine.evaluate: "eval"}

app = typer.Typer(
    help="A job queue for online RL training of language models. Try: rollq run example:arithmetic",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for panel, commands in PANELS.items():
    for command in commands:
        settings = CONTEXT_SETTINGS.get(command)
        app.command(NAMES.get(command), rich_help_panel=panel, context_settings=settings)(command)
app.add_typer(workers.app, name="worker", rich_help_panel="Workers")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"rollq {rollq.__version__}")
        raise typer.Exit


@app.callback()
def _options_without_a_command(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            help="Print the version of rollq, and exit.",
            callback=_print_version,
            is_eager=True,
        ),
    ] = False,
) -> None:
    """Declares the options of `rollq` itself. Each acts while it is parsed."""


def main() -> None:
    """Runs the command line, and shows an error that is meant for the user without a traceback."""
    tune_allocators()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A prompt may not fit the locale.
    try:
        app(prog_name="rollq")
    except RollqError as error:
        say(f"error: {error}", "red")
        sys.exit(EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED)
    except OSError as error:
        say(f"error: {error}. Check the permissions and the free space.", "red")
        sys.exit(EXIT_FAILED)
