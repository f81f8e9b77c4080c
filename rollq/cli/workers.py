"""The `rollq worker` commands."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rollq.cli.shared import AsJson, Threads, print_json
from rollq.cli.terminal import show_table
from rollq.schemas.errors import InputError, printable, suggest
from rollq.schemas.redaction import redact

if TYPE_CHECKING:
    from rollq.api.status import WorkerStatus
    from rollq.schemas.job import Stage

app = typer.Typer(help="Start, list and drain worker daemons.", no_args_is_help=True)


@app.command()
def start(
    stages: Annotated[
        str,
        typer.Option(
            metavar="LIST", help="The stages that this worker serves, separated by commas."
        ),
    ] = "generate,reward,logprob,update",
    threads: Threads = None,
    ranks: Annotated[
        int,
        typer.Option(
            min=1,
            help="The number of GPUs on each node (machine) over which the update is sharded, "
            "with one process each.",
        ),
    ] = 1,
    nodes: Annotated[
        int,
        typer.Option(
            min=1,
            help="The number of nodes (machines) over which the update is sharded. Start the "
            "worker on each of them.",
        ),
    ] = 1,
    node: Annotated[
        int,
        typer.Option(
            min=0,
            help="This machine's number among the --nodes, from 0 (the node rank). Node 0 leads "
            "the others.",
        ),
    ] = 0,
    leader: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="The address at which node 0 listens for the other nodes. It is needed, and the "
            "same on every node, if --nodes is above 1.",
        ),
    ] = None,
    exit_when_idle: Annotated[
        bool,
        typer.Option(
            "--exit-when-idle",
            help="Exit once no job has been queued or running for --idle-seconds.",
        ),
    ] = False,
    idle_seconds: Annotated[
        float,
        typer.Option(
            min=0,
            help="With --exit-when-idle, the seconds without a queued or running job after which "
            "the worker exits.",
        ),
    ] = 30,
    health_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A file that the worker touches every second, for a liveness probe, "
            "unless it stands aside as sick.",
        ),
    ] = None,
) -> None:
    """Run one worker in the foreground. SIGTERM or Ctrl-C makes it hand its work back."""
    from rollq.pipeline.training.ranks.nodes import Nodes
    from rollq.workers.daemon.worker import Worker
    from rollq.workers.settings import Settings

    served = _parse_stages(stages)
    layout = Nodes(ranks, nodes, node, leader)
    if layout.size > 1 and "update" not in served:
        raise InputError("--ranks: only the update runs on ranks. Add update to --stages.")
    _log_to_stderr()
    settings = Settings.from_environment()
    idle_limit = idle_seconds if exit_when_idle else None
    if node > 0:
        from rollq.workers.daemon.follower import Follower

        exit_status = Follower(settings, layout, threads).serve(idle_limit, health_file)
    else:
        exit_status = Worker(settings, served, threads, layout).serve(idle_limit, health_file)
    raise typer.Exit(exit_status)


@app.command("list")
def list_workers(as_json: AsJson = False) -> None:
    """List the workers that are alive, and what each is doing."""
    from rollq.api.client import Client

    workers = Client().workers()
    if as_json:
        print_json(workers)
        return
    rows = [
        (worker.id, worker.pid, ",".join(worker.stages), worker.job or "-", _activity(worker))
        for worker in workers
    ]
    show_table(("id", "pid", "stages", "holds", "unit"), rows, "No worker is alive.")
    for worker in workers:
        for stage, cause in worker.sick.items():
            typer.echo(printable(f"{worker.id} stands aside in {stage}: {cause}"))


@app.command()
def drain(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME", help="A worker's id, or a machine's name for all of its workers."
        ),
    ],
    wait: Annotated[
        bool, typer.Option("--wait", help="Return only once those workers have exited.")
    ] = False,
) -> None:
    """Have a worker finish its unit, hand its job back with a checkpoint, and exit."""
    from rollq.api.client import Client

    for worker in Client().drain(name, wait=wait):
        typer.echo(f"{worker} has exited." if wait else f"{worker} exits after its unit.")


def _activity(worker: "WorkerStatus") -> str:
    """Says in a few words what a worker is doing."""
    notes = [worker.unit] if worker.unit else []
    if worker.sick:
        notes.append("sick")
    if worker.is_leaving:
        notes.append("leaving")
    return ", ".join(notes) or "idle"


def _parse_stages(text: str) -> list["Stage"]:
    """Returns the stages that `--stages` names, in the order in which a step runs them."""
    from rollq.schemas.job import STAGES

    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in STAGES:
            raise InputError(f"--stages: '{name}' is no stage. {suggest(name, STAGES)}")
    return [stage for stage in STAGES if stage in names]


class _RedactingFormatter(logging.Formatter):
    """A log formatter that masks secrets, also those in tracebacks."""

    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_RedactingFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("rollq").setLevel(logging.INFO)
