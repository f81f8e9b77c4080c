"""The commands for whoever looks after a pool."""

import contextlib
import math
import threading
from typing import Annotated

import typer
from rich.filesize import decimal

from rollq.cli.shared import raise_all, treat_termination_as_interrupt
from rollq.local.console import results, say
from rollq.schemas.errors import InputError, RollqError, describe


def prune(
    yes: Annotated[
        bool, typer.Option("--yes", help="Delete what is listed. Without it nothing is deleted.")
    ] = False,
    ended_days_ago: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="DAYS",
            help="Also list every job that succeeded, failed or was cancelled at least so many "
            "days ago, with its weights and rollouts.",
        ),
    ] = None,
) -> None:
    """List or delete what nothing needs: leftovers of killed processes, stale cache and logs."""
    from rollq.api.lookup import Lookup
    from rollq.api.pruning import find_waste
    from rollq.workers.settings import Settings

    if ended_days_ago is not None and not math.isfinite(ended_days_ago):
        raise InputError("--ended-days-ago: give a number of days, such as 30.")
    wastes = find_waste(Lookup(Settings.from_environment()), ended_days_ago)
    if not wastes:
        say("There is nothing to prune.")
        return
    freed = 0
    errors: list[RollqError] = []
    for waste in wastes:
        try:
            if yes:
                waste.delete()
        except (RollqError, OSError) as error:
            errors.append(RollqError(describe(error)))
            continue
        freed += waste.size
        say(f"{decimal(waste.size):>10}  {waste.kind:<19}  {waste.place}", console=results)
    say(f"Freed {decimal(freed)}." if yes else f"With --yes, this frees {decimal(freed)}.")
    raise_all(errors)


def exporter(
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS",
            help="The address to listen on. With 0.0.0.0 other machines can read the metrics, "
            "and need no password.",
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on, or 0 for any free one.")
    ] = 9761,
    store_seconds: Annotated[
        int,
        typer.Option(
            min=1,
            max=10**6,
            help="The seconds between walks of the store, which measure its size.",
        ),
    ] = 600,
) -> None:
    """Serve Prometheus metrics of the jobs, waiting units, workers and store, until Ctrl-C."""
    from rollq.api.exporter import serving
    from rollq.api.lookup import Lookup
    from rollq.workers.settings import Settings

    treat_termination_as_interrupt()
    lookup = Lookup(Settings.from_environment())
    with (
        serving(lookup, host, port, store_seconds) as bound_port,
        contextlib.suppress(KeyboardInterrupt),
    ):
        name = f"[{host}]" if ":" in host else host
        say(f"metrics: http://{name}:{bound_port}/metrics")
        threading.Event().wait()


COMMANDS = (prune, exporter)
