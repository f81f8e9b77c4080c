"""Makes sharded and empty forms of a model's parameters, and puts them in their places."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn import Parameter

from rollq.pipeline.models.sharding import is_sharded, rows_of_rank


def own_shard(parameter: Parameter, mesh: DeviceMesh) -> Parameter:
    """Returns a parameter as it is if it is sharded, and else a sharded copy."""
    return parameter if is_sharded(parameter) else shard_of(parameter.detach(), parameter, mesh)


def shard_of(values: Tensor, like: Parameter, mesh: DeviceMesh) -> Parameter:
    """Makes a sharded parameter like another, and touches only this rank's rows of its values."""
    rows = values[rows_of_rank(len(values), mesh.get_local_rank(), mesh.size())]
    own = torch.empty(rows.shape, dtype=like.dtype, device=mesh.device_type).copy_(rows)
    stride = torch.empty(like.shape, device="meta").stride()
    tensor = DTensor.from_local(own, mesh, [Shard(0)], shape=like.shape, stride=stride)
    return Parameter(tensor, like.requires_grad)


def empty_twin(parameter: Parameter, device: str) -> Parameter:
    """Makes a whole parameter of the same shape. It takes no memory until it is written to."""
    tensor = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
    return Parameter(tensor, parameter.requires_grad)


def replace_parameters(model: nn.Module, replacements: Mapping[str, Parameter]) -> None:
    """Replaces parameters by name, and along with each all that are tied to it."""
    new_by_old = {model.get_parameter(name): new for name, new in replacements.items()}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old in new_by_old:
                setattr(module, name, new_by_old[old])
