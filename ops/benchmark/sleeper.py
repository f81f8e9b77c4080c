"""Runs real workers whose four stages sleep, many to a process. It prints the times of each sleep.

Only Celery's consumer is replaced, as that needs a process to itself.
"""

import contextlib
import os
import random
import sys
import threading
import time
import types
from typing import Any

import numpy as np
import pyarrow as pa
import typer
from kombu import Message

from rollq.pipeline.training.ranks.nodes import Nodes
from rollq.schemas.rollouts import schema_after
from rollq.workers.daemon import worker
from rollq.workers.daemon.celery_app import queues_of
from rollq.workers.execution import held_optimiser, loaded_job
from rollq.workers.execution.runner import Runner
from rollq.workers.plan.units import Unit
from rollq.workers.settings import Settings
from rollq.workers.tracking.usage import Usage

SECONDS = {"generate": 10.0, "reward": 1.0, "logprob": 2.0, "update": 5.0}
BATCH = {"rollouts": 32, "tokens": 512}


def sleep(stage: str) -> None:
    """Sleeps for about as long as the stage takes, and prints the start and the end."""
    seconds = SECONDS[stage]
    if stage != "update":
        seconds *= random.uniform(0.7, 1.3)
    # In one write, as all workers share the file.
    os.write(1, f"{time.time()} {time.time() + seconds}\n".encode())
    time.sleep(seconds)


def made_up(schema: pa.Schema) -> pa.Table:
    """Returns a batch with this schema, of a realistic size and with meaningless values."""
    rollouts = BATCH["rollouts"]
    tokens = BATCH["tokens"]

    def column(kind: pa.DataType) -> pa.Array:
        if pa.types.is_list(kind):
            values = pa.array(np.ones(rollouts * tokens)).cast(kind.value_type)
            return pa.ListArray.from_arrays(np.arange(rollouts + 1) * tokens, values)
        value = "{}" + " " * tokens if pa.types.is_string(kind) else 0
        return pa.array([value] * rollouts).cast(kind)

    batch = pa.table([column(field.type) for field in schema], schema=schema)
    # Version 0 in step 0 would be an evaluation.
    return batch.set_column(0, schema.field("step"), pa.array([1] * rollouts, pa.int32()))


def run_stage(
    runner: Runner, loaded: loaded_job.LoadedJob, state: object, unit: Unit, *unused: object
) -> pa.Table:
    """Sleeps in place of a stage, and returns a made-up batch."""
    sleep(unit.stage)
    return made_up(schema_after(unit.stage, loaded.job))


class Trainer(loaded_job.LocalTrainer):
    """A trainer that sleeps, and has no weights."""

    def update(self, rollouts: pa.Table, report: object, steps: int) -> pa.Table:
        sleep("update")
        return made_up(schema_after("update", self._stages.inputs.job))

    def mark_trained(self, key: str) -> None:
        pass

    def copy_weights(self) -> object:
        return lambda folder: (folder / "model.safetensors").write_bytes(b"none")


class ThreadWorker(worker.Worker):
    """A worker that takes its messages in a thread, one at a time as Celery does."""

    def _create_consumer(self) -> Any:
        return types.SimpleNamespace(start=self._consume)

    def _consume(self) -> None:
        def run_task(body: list[Any], message: Message) -> None:
            arguments, options, _callbacks = body
            self._app.tasks[message.headers["task"]].run(*arguments, **options)

        queues = [self._app.amqp.queues[name] for name in queues_of(self._advert)]
        connection = self._app.connection_for_read()
        with connection.Consumer(queues, callbacks=[run_task], no_ack=True):
            while True:
                with contextlib.suppress(TimeoutError):
                    connection.drain_events(timeout=1)


def main(stages: str, count: int, bare: bool = False) -> None:
    """With --bare no stage sleeps and a batch has one token, which leaves the ledger's own cost."""
    if bare:
        SECONDS.update(dict.fromkeys(SECONDS, 0.0))
        BATCH.update(rollouts=1, tokens=1)
    # Without torch, which takes long to import.
    devices = types.SimpleNamespace(
        use_threads=lambda count: None,
        resolve_dtype=str,
        resolve_micro_batch_tokens=lambda setting: 1,
    )
    sys.modules["rollq.pipeline.models.devices"] = devices
    worker.default_engine = lambda: "transformers"
    Runner._run_stage = run_stage
    loaded_job.LocalTrainer = Trainer
    held_optimiser.check_metrics = lambda metrics, job: None
    # So that a process can hold many: no walk of the process table, and fewer fights for the GIL.
    Usage.read = lambda usage: {}
    sys.setswitchinterval(0.05)
    settings = Settings.from_environment()
    for _ in range(count):
        one = ThreadWorker(settings, stages.split(","), threads=None, nodes=Nodes())
        threading.Thread(target=one.serve, daemon=True).start()
    threading.Event().wait()


if __name__ == "__main__":
    typer.run(main)
