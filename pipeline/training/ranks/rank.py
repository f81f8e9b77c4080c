"""The main program of a rank. It runs the worker's commands, together with the other ranks."""

import datetime
import itertools
import json
import os
import signal
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
import torch.distributed as dist

from rollq.pipeline.algorithms.registry import load_algorithm
from rollq.pipeline.data.job_rows import JobRows
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.metrics.measuring import measured
from rollq.pipeline.models.weights.saving import weights_of, write_weights
from rollq.pipeline.stages.update import UpdateStage
from rollq.pipeline.system.memory import is_out_of_memory, refusing_if_out_of_memory
from rollq.pipeline.system.progress import seconds_without_progress
from rollq.pipeline.training.ranks import sharded_checkpoint
from rollq.pipeline.training.ranks.collectives import from_all
from rollq.pipeline.training.ranks.launch import connect, record_failure
from rollq.pipeline.training.ranks.nodes import (
    COMMAND,
    CURRENT_GROUP,
    IDLE_SECONDS,
    RESULT,
    Assignment,
)
from rollq.pipeline.training.ranks.reference import ShardedReference
from rollq.pipeline.training.ranks.sharded_passes import (
    ShardedPasses,
    TooManyActivations,
    TooManyTokens,
)
from rollq.pipeline.training.ranks.start import start_policy
from rollq.pipeline.training.ranks.step_files import read_step, write_outcome
from rollq.schemas.errors import RollqError, ServiceAway, describe
from rollq.schemas.job import Stage
from rollq.schemas.report import Report

FOR_EVER = datetime.timedelta(days=3650)


class Rank:
    """One rank's shard of a job's training, whose public methods `RankGroup` calls by name."""

    def __init__(self, inputs: Inputs) -> None:
        self._job = inputs.job
        self._is_first = dist.get_rank() == 0
        with refusing_if_out_of_memory("the model's weights"):
            self._policy, self._peft_model = start_policy(inputs)
        algorithm = load_algorithm(inputs)
        self._stage = UpdateStage(algorithm, self._policy, ShardedPasses, JobRows(inputs))
        self._reference = ShardedReference(inputs, self._policy)

    def logprob(self, folder: str) -> dict[str, Any]:
        """Runs the fused plan's logprob stage on the batch in a folder."""
        batch = read_step(Path(folder))
        with measured() as report:
            scored = self._stage.fused(batch, self._reference, report)
        return self._finish("logprob", scored, report, Path(folder))

    def update(self, folder: str, steps: int) -> dict[str, Any]:
        """Trains on the step in a folder."""
        rollouts = read_step(Path(folder))
        with measured() as report:
            trained = self._stage(rollouts, report, steps)
        return self._finish("update", trained, report, Path(folder))

    def save_version(self, folder: str) -> None:
        """Gathers the trained weights, or the adapter, for the first rank to write."""
        model = self._policy.model
        dtype = self._policy.dtype
        if self._peft_model:
            from rollq.pipeline.models.weights.lora import adapter_weights, save_adapter

            weights = adapter_weights(self._peft_model)
            if self._is_first:
                save_adapter(self._peft_model, weights, self._job, Path(folder))
        else:
            weights = weights_of(model, dtype, keep=self._is_first)
            if self._is_first:
                write_weights(model, weights, dtype, Path(folder))

    def save_checkpoint(self, folder: str) -> None:
        sharded_checkpoint.save(self._stage, Path(folder))

    def load_checkpoint(self, folder: str) -> None:
        sharded_checkpoint.load(self._stage, Path(folder))

    def _finish(
        self, stage: Stage, rollouts: pa.Table, report: Report, folder: Path
    ) -> dict[str, Any]:
        """Writes a stage's outcome to the folder, and returns the report of all ranks."""
        if self._is_first:
            write_outcome(rollouts, stage, self._job, folder)
        notice = self._policy.notice
        warnings = report.warnings | ({"plain_path": notice} if notice else {})
        report.warnings = dict(from_all(list(warnings.items())))
        report.peak_memory_mb = max(from_all([report.peak_memory_mb]))
        return report.model_dump()


def main(host: str, port: str, group_id: str, number: str, inputs_folder: str) -> None:
    """Serves as rank `number` of a group until it is killed, or records why it failed and exits."""

    def new_connection() -> dist.Store:
        """Connects to the group's keys. Each user needs its own, as a wait blocks the others."""
        return dist.PrefixStore(group_id, connect(host, int(port)))

    # A scheduler may send SIGTERM to every process, but the worker needs its ranks to checkpoint.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    store = new_connection()
    rank = int(number)
    try:
        group = Assignment.model_validate_json(connect(host, int(port)).get(CURRENT_GROUP))
        _join(group, rank, new_connection())
        if rank == 0:
            threading.Thread(target=_tell_progress, args=[new_connection()], daemon=True).start()
        _serve(Rank(Inputs(group.job, Path(inputs_folder))), store)
    except TooManyActivations:
        record_failure(store, "activations", "")
    except TooManyTokens as error:
        record_failure(store, "memory", "", error.tokens)
    except ServiceAway as error:
        record_failure(store, "service", str(error))
    except RollqError as error:
        record_failure(store, "misuse", str(error))
    except Exception as error:
        traceback.print_exc()
        kind = "memory" if is_out_of_memory(error) else "raised"
        record_failure(store, kind, f"rank {rank}: {describe(error)[:1000]}")
    finally:
        os._exit(1)  # An orderly exit would wait for the other ranks.


def _join(group: Assignment, rank: int, store: dist.Store) -> None:
    """Picks this rank's device, and joins the process group."""
    device = None
    if torch.cuda.is_available():
        device = torch.device("cuda", rank % group.ranks)
        torch.cuda.set_device(device)
    # The worker's own deadline decides when the ranks have hung.
    store.set_timeout(FOR_EVER)
    dist.init_process_group(
        "nccl" if device else "gloo",
        store=store,
        rank=rank,
        world_size=group.ranks * group.nodes,
        timeout=datetime.timedelta(days=7),
        device_id=device,
    )


def _serve(rank: Rank, store: dist.Store) -> None:
    """Runs the worker's commands in order. The first rank answers, once all have finished."""
    for call in itertools.count(1):
        command_key = COMMAND.format(call=call)
        store.wait([command_key], FOR_EVER)
        method, arguments = json.loads(store.get(command_key))
        result = getattr(rank, method)(**arguments)
        dist.barrier()
        if dist.get_rank() == 0:
            store.set(RESULT.format(call=call), json.dumps(result))


def _tell_progress(store: dist.Store) -> None:
    """Tells the worker every second for how long this rank has made no progress."""
    while True:
        store.set(IDLE_SECONDS, str(seconds_without_progress()))
        time.sleep(1)
