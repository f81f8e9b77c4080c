"""The `rollq worker` commands."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from rollq.cli.shared import AsJson, Threads, print_json
from rollq.schemas.errors import InputError, suggest
from rollq.schemas.redaction import redact
from rollq.terminal import show_table

app = typer.Typer(help="Start and list worker daemons.", no_args_is_help=True)


class _Redacting(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


@app.command()
def start(
    stages: Annotated[
        str, typer.Option(help="The stages to serve, with commas between.")
    ] = "generate,reward,logprob,update",
    threads: Threads = None,
    exit_when_idle: Annotated[
        bool, typer.Option("--exit-when-idle", help="Exit once no job is queued or running.")
    ] = False,
    idle_seconds: Annotated[float, typer.Option(min=0, help="For this long.")] = 30,
    health_file: Annotated[
        Path | None, typer.Option(help="A file to touch every second, for a liveness probe.")
    ] = None,
) -> None:
    """Run one worker in the foreground. SIGTERM or Ctrl-C makes it hand its work back."""
    from rollq.schemas.job import STAGES
    from rollq.workers.settings import Settings
    from rollq.workers.worker import Worker

    wanted = [stage.strip() for stage in stages.split(",")]
    for name in wanted:
        if name not in STAGES:
            raise InputError(f"--stages: '{name}' is no stage. {suggest(name, STAGES)}")
    handler = logging.StreamHandler()
    handler.setFormatter(_Redacting("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("rollq").setLevel(logging.INFO)
    worker = Worker(Settings.from_environment(), [s for s in STAGES if s in wanted], threads)
    raise typer.Exit(worker.serve(idle_seconds if exit_when_idle else None, health_file))


@app.command("list")
def list_workers(as_json: AsJson = False) -> None:
    """List the workers that are alive, and what each is doing."""
    from rollq.client import Client

    workers = Client().workers()
    if as_json:
        print_json(workers)
        return
    rows = [(w.id, w.pid, ",".join(w.stages), w.job or "-", w.unit or "idle") for w in workers]
    show_table(("id", "pid", "stages", "holds", "unit"), rows, "No worker is alive.")
