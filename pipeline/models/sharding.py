"""Converts between whole tensors and tensors that may be sharded over ranks."""

import math

from torch import Tensor


def whole(tensor: Tensor) -> Tensor:
    """Returns a tensor detached, and gathered from all ranks if it is sharded.

    Every rank must ask for the sharded ones, in the same order.
    """
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def placed_like(parameter: Tensor, tensor: Tensor) -> Tensor:
    """Copies a tensor to a parameter's device, sharded like it unless it is a single number."""
    tensor = tensor.to(parameter.device, copy=True)
    if not hasattr(parameter, "device_mesh") or not hasattr(parameter, "placements"):
        return tensor
    if tensor.ndim == 0:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = parameter.device_mesh, parameter.placements
    # A clone, or the shard might keep the whole tensor alive.
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None).clone()


def local_part(tensor: Tensor) -> tuple[Tensor, int]:
    """Returns this rank's rows of a tensor, and the flat index in the whole at which they start."""
    if not hasattr(tensor, "to_local") or not hasattr(tensor, "device_mesh"):
        return tensor, 0
    mesh = tensor.device_mesh
    # FSDP cuts the first dimension as `torch.chunk` does, so only the last parts are shorter.
    rows_per_rank = math.ceil(len(tensor) / mesh.size())
    first_row = min(len(tensor), rows_per_rank * mesh.get_local_rank())
    return tensor.to_local(), first_row * math.prod(tensor.shape[1:])
