"""The main program of a rank. Only the first reads and writes the worker's files."""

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

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from rollq.pipeline.algorithms.registry import load_algorithm
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.metrics.measuring import measured
from rollq.pipeline.models.devices import find_device
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.models.rounding import spread_master_weights
from rollq.pipeline.models.weights.loading import load_start
from rollq.pipeline.models.weights.saving import weights_of, write_weights
from rollq.pipeline.system.memory import is_out_of_memory, release_memory
from rollq.pipeline.system.progress import note_progress, seconds_without_progress
from rollq.pipeline.training import checkpoint
from rollq.pipeline.training.ranks.collectives import (
    from_all,
    from_first,
    from_rank,
    tensors_from_first,
)
from rollq.pipeline.training.ranks.launch import connect, record_failure
from rollq.pipeline.training.ranks.nodes import (
    COMMAND,
    CURRENT_GROUP,
    IDLE_SECONDS,
    RESULT,
    Assignment,
)
from rollq.pipeline.training.ranks.sharded_policy import ShardedPolicy
from rollq.pipeline.training.ranks.update import ShardedUpdate, TooManyTokens
from rollq.schemas.errors import RollqError, describe
from rollq.schemas.rollouts import from_ipc, to_ipc

FOR_EVER = datetime.timedelta(days=3650)


class Rank:
    """One rank's shard of a job's training, whose public methods `RankGroup` calls by name."""

    def __init__(self, group: Assignment, inputs: Inputs) -> None:
        self._job = inputs.job
        self._is_first = dist.get_rank() == 0
        self._peft_model: Any = None
        mesh = init_device_mesh(find_device().type, (dist.get_world_size(),))
        # In turns, so that a node never has more than one whole model in memory.
        for turn in range(group.ranks):
            if turn == dist.get_rank() % group.ranks:
                self._policy = ShardedPolicy(self._load(inputs), mesh)
                release_memory()
            dist.barrier()
            note_progress()
        spread_master_weights(self._peft_model or self._policy.model, inputs.job)
        self._stage = ShardedUpdate(load_algorithm(inputs), self._policy)

    def update(self, file: str, steps: int) -> dict[str, Any]:
        """Trains on the rollouts in a file, writes them back to it, and returns the report."""
        rollouts = from_ipc(from_rank(0, Path(file).read_bytes() if self._is_first else b""))
        with measured() as report:
            rollouts = self._stage(rollouts, report, steps)
        if self._is_first:
            Path(file).write_bytes(to_ipc(rollouts))
        report.peak_memory_mb = max(from_all([report.peak_memory_mb]))
        return report.model_dump()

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
        checkpoint.save_checkpoint(self._stage, Path(folder) if self._is_first else None)

    def load_checkpoint(self, folder: str) -> None:
        path = Path(folder)
        state = from_first(checkpoint.read_algorithm_state(path) if self._is_first else None)
        tensors = tensors_from_first(checkpoint.read_tensors(path) if self._is_first else ())
        checkpoint.restore(self._stage, state, tensors)

    def _load(self, inputs: Inputs) -> Policy:
        """Loads version 0 whole into host memory, with its adapter if the job has one."""
        policy = load_start(inputs, trainable=not inputs.job.lora, device=torch.device("cpu"))
        if inputs.job.lora:
            from rollq.pipeline.models.weights.lora import add_adapter

            self._peft_model = add_adapter(policy.model, inputs)
        return policy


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
        _serve(Rank(group, Inputs(group.job, Path(inputs_folder))), store)
    except TooManyTokens as error:
        record_failure(store, "memory", "", error.tokens)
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
