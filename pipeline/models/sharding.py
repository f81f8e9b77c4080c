"""Converts between whole tensors and tensors that may be sharded over ranks."""

import math

from torch import Tensor


def whole(tensor: Tensor) -> Tensor:
    """Returns a tensor detached, and gathered from all ranks if it is sharded.

    Every rank must ask for the sharded ones, in the same order.
    """
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def rows_of_rank(rows: int, rank: int, ranks: int) -> slice:
    """Returns which of a sharded tensor's rows a rank has.

    FSDP cuts the first dimension as `torch.chunk` does, so the last parts are shorter, or empty.
    """
    rows_per_rank = math.ceil(rows / ranks)
    return slice(min(rows, rank * rows_per_rank), min(rows, (rank + 1) * rows_per_rank))


def local_part(tensor: Tensor) -> tuple[Tensor, int]:
    """Returns this rank's rows of a tensor, and the flat index in the whole at which they start."""
    if not hasattr(tensor, "to_local") or not hasattr(tensor, "device_mesh"):
        return tensor, 0
    mesh = tensor.device_mesh
    rows = rows_of_rank(len(tensor), mesh.get_local_rank(), mesh.size())
    return tensor.to_local(), rows.start * math.prod(tensor.shape[1:])
