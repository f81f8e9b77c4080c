"""The `rollq worker` commands."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from rollq.cli.shared import AsJson, Threads, print_json
from rollq.cli.terminal import show_table
from rollq.schemas.errors import InputError, suggest
from rollq.schemas.redaction import redact

app = typer.Typer(help="Start and list worker daemons.", no_args_is_help=True)


class _Redacting(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


@app.command()
def start(
    stages: Annotated[
        str, typer.Option(metavar="LIST", help="The stages to serve, with commas between.")
    ] = "generate,reward,logprob,update",
    threads: Threads = None,
    ranks: Annotated[
        int, typer.Option(min=1, help="Spread the update over this many GPUs of each node.")
    ] = 1,
    nodes: Annotated[int, typer.Option(min=1, help="The machines that the ranks are on.")] = 1,
    node: Annotated[int, typer.Option(min=0, help="Which of them this is, from 0.")] = 0,
    leader: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where node 0 listens for the others.")
    ] = None,
    exit_when_idle: Annotated[
        bool, typer.Option("--exit-when-idle", help="Exit once no job is queued or running.")
    ] = False,
    idle_seconds: Annotated[
        float, typer.Option(min=0, help="How long to be idle before that.")
    ] = 30,
    health_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A file to touch every second, for a liveness probe."),
    ] = None,
) -> None:
    """Run one worker in the foreground. SIGTERM or Ctrl-C makes it hand its work back."""
    from rollq.pipeline.training.ranks.nodes import Nodes
    from rollq.schemas.job import STAGES
    from rollq.workers.daemon.worker import Worker
    from rollq.workers.settings import Settings

    wanted = [stage.strip() for stage in stages.split(",")]
    for name in wanted:
        if name not in STAGES:
            raise InputError(f"--stages: '{name}' is no stage. {suggest(name, STAGES)}")
    layout = Nodes(ranks, nodes, node, leader)
    if layout.size > 1 and "update" not in wanted:
        raise InputError("--ranks: only the update runs on ranks. Add update to --stages.")
    handler = logging.StreamHandler()
    handler.setFormatter(_Redacting("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("rollq").setLevel(logging.INFO)
    settings, until = Settings.from_environment(), idle_seconds if exit_when_idle else None
    if node:
        from rollq.workers.daemon.follower import Follower

        raise typer.Exit(Follower(settings, layout, threads).serve(until, health_file))
    worker = Worker(settings, [stage for stage in STAGES if stage in wanted], threads, layout)
    raise typer.Exit(worker.serve(until, health_file))


@app.command("list")
def list_workers(as_json: AsJson = False) -> None:
    """List the workers that are alive, and what each is doing."""
    from rollq.api.client import Client

    workers = Client().workers()
    if as_json:
        print_json(workers)
        return
    rows = [(w.id, w.pid, ",".join(w.stages), w.job or "-", w.unit or "idle") for w in workers]
    show_table(("id", "pid", "stages", "holds", "unit"), rows, "No worker is alive.")
