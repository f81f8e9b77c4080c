"""Goes between a whole tensor and one that is spread over ranks, if it is."""

from torch import Tensor


def whole(tensor: Tensor) -> Tensor:
    """Every rank must ask for a sharded one, in the same order."""
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def placed_like(parameter: Tensor, tensor: Tensor) -> Tensor:
    """A copy on the parameter's device, sharded like it unless it is a single number."""
    tensor = tensor.to(parameter.device, copy=True)
    if not (hasattr(parameter, "device_mesh") and hasattr(parameter, "placements") and tensor.ndim):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = parameter.device_mesh, parameter.placements
    # A clone, or the shard might keep the whole tensor alive.
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None).clone()
