"""Starts a rank's policy."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.devices import find_device
from rollq.pipeline.models.rounding import spread_master_weights
from rollq.pipeline.models.weights.loading import load_start
from rollq.pipeline.training.ranks.sharded_policy import ShardedPolicy


def start_policy(inputs: Inputs) -> tuple[ShardedPolicy, Any]:
    """Returns version 0, ready to train, with peft's wrapper of its model if it has an adapter."""
    mesh = init_device_mesh(find_device().type, (dist.get_world_size(),))
    peft_model = None
    # In turns, so that a node never has more than one whole model in memory.
    for turn in range(dist.get_world_size()):
        if turn == dist.get_rank():
            policy = load_start(inputs, trainable=not inputs.job.lora, device=torch.device("cpu"))
            if inputs.job.lora:
                from rollq.pipeline.models.weights.lora import add_adapter

                peft_model = add_adapter(policy.model, inputs)
            sharded = ShardedPolicy(policy, mesh)
        dist.barrier()
    spread_master_weights(peft_model or sharded.model, inputs.job)
    return sharded, peft_model
