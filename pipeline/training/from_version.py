"""Makes a checkpoint of a version's weights alone, from which AdamW starts afresh."""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.rounding import spread_master_weight
from rollq.pipeline.models.weights.loading import empty_start, read_files
from rollq.pipeline.models.weights.tensor_files import TensorFiles
from rollq.pipeline.training.checkpoint import WEIGHT, in_shards, shard_file, write_state


def write_checkpoint_of(inputs: Inputs, version: Path, folder: Path) -> None:
    """Writes a checkpoint of a job's version to a folder, with one shard in memory at a time."""

    def master_weights() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in _trained_weights(inputs, version):
            weight = tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            spread_master_weight(name, weight, inputs.job)
            yield f"{WEIGHT}/{name}", weight

    for number, shard in enumerate(in_shards(master_weights())):
        save_file(shard, shard_file(folder, number))
    write_state({}, folder)


def _trained_weights(inputs: Inputs, version: Path) -> Iterator[tuple[str, Tensor]]:
    """Yields each trained weight of a version once, under the name of its parameter."""
    model = empty_start(inputs)
    if inputs.job.lora:
        from rollq.pipeline.models.weights.lora import WEIGHTS_FILE, adapter_parameters, add_adapter

        parameters = adapter_parameters(add_adapter(model, inputs))
        tensors = iter(load_file(version / WEIGHTS_FILE).items())
    else:
        parameters = model.state_dict(keep_vars=True)
        tensors = read_files(model, TensorFiles(version))
    names = {id(weight): name for name, weight in model.named_parameters() if weight.requires_grad}
    for key, tensor in tensors:
        name = names.pop(id(parameters[key]), None)
        if name:
            yield name, tensor
