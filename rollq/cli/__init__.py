"""The `rollq` command. Each command imports what it needs, so that `--help` is instant."""

import io
import sys

import typer

from rollq.cli import jobs, machine, results, workers
from rollq.local.console import say
from rollq.pipeline.system.allocators import tune_allocators
from rollq.schemas.errors import InputError, RollqError

app = typer.Typer(
    help="A job queue for online RL training of language models. Try: rollq run example:arithmetic",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for panel, module in (("On this machine", machine), ("Jobs", jobs), ("Results", results)):
    for command in module.COMMANDS:
        app.command(rich_help_panel=panel)(command)
app.add_typer(workers.app, name="worker", rich_help_panel="Workers")


def main() -> None:
    tune_allocators()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A prompt may not fit the locale.
    try:
        app(prog_name="rollq")
    except RollqError as error:
        say(f"error: {error}", "red")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        say(f"error: {error}. Check the permissions and the free space.", "red")
        sys.exit(1)
