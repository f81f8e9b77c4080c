"""Parses a command line as rollq would, without running it."""

import typer

from rollq.cli import app
from rollq.pipeline.training.ranks.nodes import Nodes
from rollq.schemas.job import STAGES


def parse(arguments):
    """The values of its parameters. It raises if rollq has no such command or option."""
    command, arguments = typer.main.get_command(app), list(arguments)
    while arguments and not arguments[0].startswith("-") and hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    known = {option for parameter in command.params for option in parameter.opts} | {"--help"}
    # These act while they are parsed.
    if acting := {"--help", "--install-completion", "--version"} & set(arguments):
        assert acting <= known
        return {}
    values = command.make_context("rollq", arguments).params
    if "stages" in values:
        assert set(values["stages"].split(",")) <= set(STAGES)
        Nodes(*(values[name] for name in ("ranks", "nodes", "node", "leader")))
    return values
