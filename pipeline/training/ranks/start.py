"""Starts a rank's policy on the meta device, and reads only that rank's rows of each weight."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn import Parameter

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.devices import DTYPES, find_device
from rollq.pipeline.models.paths import policy_for
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.models.rounding import spread_master_weights
from rollq.pipeline.models.sharding import whole
from rollq.pipeline.models.weights.loading import compute_buffers, empty_start, read_start
from rollq.pipeline.system.memory import release_memory
from rollq.pipeline.system.progress import note_progress
from rollq.pipeline.training.ranks.parameters import empty_twin, replace_parameters, shard_of
from rollq.pipeline.training.ranks.sharded_policy import ShardedPolicy


def start_policy(inputs: Inputs) -> tuple[ShardedPolicy, Any]:
    """Returns version 0, ready to train, with peft's wrapper of its model if it has an adapter."""
    job = inputs.job
    mesh = _mesh()
    policy = _read_start(inputs, DTYPES[job.model.dtype] if job.lora else torch.float32, mesh)
    peft_model = _add_adapter(policy.model, inputs) if job.lora else None
    sharded = ShardedPolicy(policy, mesh)
    spread_master_weights(peft_model or policy.model, job)
    release_memory()
    return sharded, peft_model


def start_reference(inputs: Inputs) -> ShardedPolicy:
    """Returns version 0 of a job without an adapter, frozen and in the job's precision."""
    mesh = _mesh()
    policy = _read_start(inputs, DTYPES[inputs.job.model.dtype], mesh)
    policy.model.requires_grad_(False)
    return ShardedPolicy(policy, mesh)


def _mesh() -> DeviceMesh:
    return init_device_mesh(find_device().type, (dist.get_world_size(),))


def _read_start(inputs: Inputs, weights_dtype: torch.dtype, mesh: DeviceMesh) -> Policy:
    """Returns the job's model with this rank's shard of each weight, and no adapter."""
    settings = inputs.job.model
    model = empty_start(inputs, weights_dtype)
    compute_buffers(model, find_device())
    # Before any weight is sharded, as the plain path tries its output head out.
    policy = policy_for(model, DTYPES[settings.dtype], DTYPES.get(settings.head_dtype))
    _read_own_rows(model, inputs, mesh)
    return policy


def _read_own_rows(model: Any, inputs: Inputs, mesh: DeviceMesh) -> None:
    """Gives a model on the meta device its shard of each weight, and its buffers whole.

    A weight that is stored as the model has it is only mapped, so the other rows are never read.
    One that is converted, as experts are stacked, is whole in host memory until the next.
    """
    targets = model.state_dict(keep_vars=True)
    shards = {}
    for name, tensor in read_start(inputs, model):
        target = targets[name]
        if isinstance(target, Parameter):
            shards[name] = shard_of(tensor, target, mesh)
        else:
            torch.utils.swap_tensors(target, tensor.to(find_device(), target.dtype, copy=True))
        note_progress()
    replace_parameters(model, shards)


def _add_adapter(model: Any, inputs: Inputs) -> Any:
    """Adds the adapter that one process would, whole, to a model whose weights are sharded.

    peft takes a layer's size and device from its weight, so it is shown empty, whole ones.
    """
    from rollq.pipeline.models.weights.lora import add_adapter

    shards = dict(model.named_parameters())
    stand_ins = {name: empty_twin(shard, "cpu") for name, shard in shards.items()}
    if inputs.has_adapter:
        # The adapter's file may have copies of these, which are compared with the model's.
        embeddings = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        for name, shard in shards.items():
            if shard in embeddings:
                stand_ins[name] = Parameter(whole(shard).cpu())
    replace_parameters(model, stand_ins)
    peft_model = add_adapter(model, inputs)
    shard_for = {stand_ins[name]: shard for name, shard in shards.items()}
    # An adapter that trains some of the model's own weights has brought their values.
    frozen = {
        name: shard_for[parameter].requires_grad_(False)
        for name, parameter in model.named_parameters()
        if parameter in shard_for and not parameter.requires_grad
    }
    replace_parameters(model, frozen)
    return peft_model
