"""Runs rollq's own update on fake tensors at real model sizes, and counts its memory and calls."""

import contextlib
import weakref
from collections import Counter
from typing import NamedTuple
from unittest import mock

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollq.pipeline.algorithms.registry import load_algorithm
from rollq.pipeline.models.paths import policy_for
from rollq.pipeline.models.weights.loading import empty_start
from rollq.pipeline.models.weights.lora import add_adapter
from rollq.pipeline.stages.update import UpdateStage
from rollq.pipeline.training.ranks.sharded_policy import ShardedPolicy
from rollq.schemas.report import Report
from rollq.schemas.rollouts import schema_after
from tests.fused_attention import fused_attention_on_cpu

aten = torch.ops.aten
ROLLOUTS = 2


class Counts(NamedTuple):
    peak_bytes: int
    checkpoints_activations: bool
    # For each rollout.
    attention_forwards: float
    attention_backwards: float


def count_update(inputs, prompt_tokens, gpu_bytes, ranks=1):
    """Counts the second step of a bfloat16 job, or one rank's part of it, on a GPU of that size.

    The step has two rollouts of full length, so the second runs beside the first one's gradient.
    """
    model = empty_start(inputs, torch.bfloat16 if inputs.job.lora else torch.float32)
    if inputs.job.lora:
        add_adapter(model, inputs)
    rollouts = _step(inputs.job, prompt_tokens)
    tally = _Tally()
    with contextlib.ExitStack() as stack:
        for module in ("models.output_head", "stages.checkpointing"):
            name = f"rollq.pipeline.{module}.gpu_bytes"
            stack.enter_context(mock.patch(name, return_value=gpu_bytes))
        mesh = stack.enter_context(_fake_mesh(ranks)) if ranks > 1 else None
        stack.enter_context(fused_attention_on_cpu())
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(tally.counting())
        stack.enter_context(_ZerosForValues())
        _give_fake_tensors(model)
        policy = policy_for(model, torch.bfloat16)
        if mesh:
            policy = ShardedPolicy(policy, mesh)
        stage = UpdateStage(load_algorithm(inputs), policy)
        # All that a first step leaves behind is AdamW's state.
        stage.optimiser.step(1.0)
        tally.peak = 0
        stage(rollouts, Report())
    return Counts(
        tally.peak,
        stage.passes.checkpointing.is_on,
        tally.calls[aten._flash_attention_forward.default] / ROLLOUTS,
        tally.calls[aten._flash_attention_backward.default] / ROLLOUTS,
    )


def _step(job, prompt_tokens):
    length = job.generate.max_new_tokens
    shared = {"step": 2, "version": 1, "group": 0, "finish_reason": "stop"}
    shared |= {"prompt_ids": [0] * prompt_tokens, "loss_mask": [True] * length}
    shared |= dict.fromkeys(["logprobs", "sampler_logprobs", "entropy"], np.zeros(length))
    rows = [
        shared | {"rollout": index, "reward": index, "response_ids": [index] * length}
        for index in range(ROLLOUTS)
    ]
    return pa.Table.from_pylist(rows, schema_after("logprob", job))


def _give_fake_tensors(model):
    fakes = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight not in fakes:
                empty = torch.empty(weight.shape, dtype=weight.dtype)
                fakes[weight] = torch.nn.Parameter(empty, weight.requires_grad)
            module._parameters[name] = fakes[weight]
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = torch.empty(buffer.shape, dtype=buffer.dtype)


@contextlib.contextmanager
def _fake_mesh(ranks):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        yield init_device_mesh("cpu", (ranks,))
    finally:
        dist.destroy_process_group()


class _ZerosForValues(TorchFunctionMode):
    """Answers code that reads a fake tensor as an array."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.numpy:
            return np.zeros(args[0].shape, np.float32)
        return function(*args, **(kwargs or {}))


class _Tally(TorchDispatchMode):
    """Counts the calls of each operation, and the most bytes of storage that are alive at once."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()
        self.peak = 0
        self._alive = 0
        self._sizes = {}
        self._is_paused = False

    @contextlib.contextmanager
    def counting(self):
        resize = torch.UntypedStorage.resize_
        propagate = ShardingPropagator._propagate_tensor_meta_non_cached

        def counted_resize(storage, size):
            """FSDP frees and refills its gathered weights this way, which is no operation."""
            resize(storage, size)
            self._note(storage)

        def uncounted_propagate(*arguments):
            """DTensor works out shapes on whole tensors, which no rank ever has."""
            with mock.patch.object(self, "_is_paused", new=True):
                return propagate(*arguments)

        with (
            mock.patch.object(torch.UntypedStorage, "resize_", counted_resize),
            mock.patch.object(
                ShardingPropagator, "_propagate_tensor_meta_non_cached", uncounted_propagate
            ),
            self,
        ):
            yield

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if function is aten._local_scalar_dense.default and args[0].dtype == torch.bool:
            return True
        if function is aten._local_scalar_dense.default and args[0].is_floating_point():
            return 1.0
        result = function(*args, **(kwargs or {}))
        if not self._is_paused:
            self.calls[function] += 1
            for tensor in tree_leaves(result):
                # A sparse tensor's values have been counted as the tensor that it was made of.
                if isinstance(tensor, torch.Tensor) and not (tensor.is_meta or tensor.is_sparse):
                    self._note(tensor.untyped_storage())
        return result

    def _note(self, storage):
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self._alive += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self._alive)

    def _forget(self, key):
        self._alive -= self._sizes.pop(key)
