"""Writes a model as a folder that `from_pretrained` loads, its shards in parallel."""

import copy
import json
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from rollq.pipeline.models.sharding import whole
from rollq.pipeline.models.weights.hub import INDEX_FILE
from rollq.pipeline.system.parallel import in_parallel

SHARD_BYTES = 2**30

Weights = dict[str, Tensor]


def weights_of(model: PreTrainedModel, dtype: torch.dtype, keep: bool = True) -> Weights:
    """Brings a model's whole weights to host memory, in `dtype`.

    Every rank must take part. One that will not write them passes `keep=False`.
    """
    converted = {}
    for parameter in model.parameters():
        tensor = whole(parameter.detach().to(dtype))
        converted[parameter] = tensor.cpu() if keep else torch.empty(0)
    # By way of the parameter, so that two names of a tied weight still share one tensor.
    named = model.named_parameters(remove_duplicate=False)
    return model.state_dict() | {name: converted[parameter] for name, parameter in named}


def write_weights(
    model: PreTrainedModel,
    weights: Weights,
    dtype: torch.dtype,
    folder: Path,
    extra: Weights | None = None,
) -> None:
    """Writes weights as safetensors shards, with the model's configuration.

    They get the names of the model's own checkpoints, which are those that vLLM knows. The `extra`
    ones have such names already.
    """
    weights = remove_tied_weights_from_state_dict(dict(weights), model)
    write_shards(revert_weight_conversion(model, weights) | (extra or {}), folder)
    config = copy.deepcopy(model.config)
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)


def write_shards(weights: Weights, folder: Path) -> None:
    """Writes tensors under the names that they have, with an index if they take several files."""
    split = split_torch_state_dict_into_shards(weights, max_shard_size=SHARD_BYTES)

    def write_shard(file: str) -> None:
        shard = {name: weights[name].contiguous() for name in split.filename_to_tensors[file]}
        save_file(shard, folder / file, metadata={"format": "pt"})

    folder.mkdir(parents=True, exist_ok=True)
    in_parallel(write_shard, split.filename_to_tensors)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX_FILE).write_text(json.dumps(index, sort_keys=True), encoding="utf-8")


def save_weights(
    model: PreTrainedModel, dtype: torch.dtype, folder: Path, extra: Weights | None = None
) -> None:
    write_weights(model, weights_of(model, dtype), dtype, folder, extra)
