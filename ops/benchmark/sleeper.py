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
ROLLOUTS, TOKENS = 32, 512


def sleep(stage: str) -> None:
    seconds = SECONDS[stage] * (1 if stage == "update" else random.uniform(0.7, 1.3))
    # In one write, as all workers share the file.
    os.write(1, f"{time.time()} {time.time() + seconds}\n".encode())
    time.sleep(seconds)


def made_up(schema: pa.Schema) -> pa.Table:
    def column(kind: pa.DataType) -> pa.Array:
        if pa.types.is_list(kind):
            values = pa.array(np.ones(ROLLOUTS * TOKENS)).cast(kind.value_type)
            return pa.ListArray.from_arrays(np.arange(ROLLOUTS + 1) * TOKENS, values)
        text = pa.types.is_string(kind)
        return pa.array(["{}" + " " * TOKENS if text else 0] * ROLLOUTS).cast(kind)

    return pa.table([column(field.type) for field in schema], schema=schema)


class Stages(JobStages):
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
    def update(self, rollouts: pa.Table, report: object, steps: int) -> pa.Table:
        sleep("update")
        return made_up(schema_after("update", self._stages.inputs.job))

    def mark_trained(self, key: str) -> None:
        pass

    def copy_weights(self) -> object:
        return lambda folder: (folder / "model.safetensors").write_bytes(b"none")


if __name__ == "__main__":
    # Without torch, of which 32 copies would take minutes to start.
    loading = types.SimpleNamespace(use_threads=lambda count: None, resolve_dtype=str)
    sys.modules["rollq.pipeline.models.loading"] = loading
    worker.default_engine = lambda: "transformers"
    job_work.JobStages, job_work.LocalTrainer = Stages, Trainer
    job_work.check_metrics = lambda metrics, job: None
    worker.Worker(Settings.from_environment(), sys.argv[1].split(","), None, Nodes()).serve()
