"""A real worker whose four stages sleep. It prints when each sleep starts and ends."""

import os
import random
import sys
import time
import types

import numpy as np
import pyarrow as pa

from rollq.pipeline.stages.job_stages import JobStages
from rollq.pipeline.training.ranks.nodes import Nodes
from rollq.schemas.rollouts import schema_after
from rollq.workers.daemon import worker
from rollq.workers.execution import job_work
from rollq.workers.settings import Settings

SECONDS = {"generate": 10.0, "reward": 1.0, "logprob": 2.0, "update": 12.5}
ROLLOUTS = 32
TOKENS = 512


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

    def column(kind: pa.DataType) -> pa.Array:
        if pa.types.is_list(kind):
            values = pa.array(np.ones(ROLLOUTS * TOKENS)).cast(kind.value_type)
            return pa.ListArray.from_arrays(np.arange(ROLLOUTS + 1) * TOKENS, values)
        value = "{}" + " " * TOKENS if pa.types.is_string(kind) else 0
        return pa.array([value] * ROLLOUTS).cast(kind)

    batch = pa.table([column(field.type) for field in schema], schema=schema)
    # Version 0 in step 0 would be an evaluation.
    return batch.set_column(0, schema.field("step"), pa.array([1] * ROLLOUTS, pa.int32()))


class Stages(JobStages):
    """Stages that sleep, and then return a made-up batch."""

    def generate(self, *unused: object) -> pa.Table:
        return self._stage("generate")

    def reward(self, *unused: object) -> pa.Table:
        return self._stage("reward")

    def logprob(self, *unused: object) -> pa.Table:
        return self._stage("logprob")

    def _stage(self, stage: str) -> pa.Table:
        sleep(stage)
        return made_up(schema_after(stage, self.inputs.job))


class Trainer(job_work.LocalTrainer):
    """A trainer that sleeps, and has no weights."""

    def update(self, rollouts: pa.Table, report: object, steps: int) -> pa.Table:
        sleep("update")
        return made_up(schema_after("update", self._stages.inputs.job))

    def mark_trained(self, key: str) -> None:
        pass

    def copy_weights(self) -> object:
        return lambda folder: (folder / "model.safetensors").write_bytes(b"none")


if __name__ == "__main__":
    # Without torch, of which 32 copies would take minutes to start.
    devices = types.SimpleNamespace(
        use_threads=lambda count: None,
        resolve_dtype=str,
        resolve_micro_batch_tokens=lambda setting: 1,
    )
    sys.modules["rollq.pipeline.models.devices"] = devices
    worker.default_engine = lambda: "transformers"
    job_work.JobStages = Stages
    job_work.LocalTrainer = Trainer
    job_work.check_metrics = lambda metrics, job: None
    stages = sys.argv[1].split(",")
    worker.Worker(Settings.from_environment(), stages, threads=None, nodes=Nodes()).serve()
