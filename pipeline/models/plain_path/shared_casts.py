"""Lets several forward passes keep one bfloat16 copy of the master weights between them."""

from collections.abc import Hashable

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


def sharing_casts() -> saved_tensors_hooks:
    """Returns a context in which autograd keeps only the first cast of each trained weight.

    Each pass under an autocast of its own would keep a copy of the whole model. Under a single
    autocast they would share one, but their gradients would be summed in bfloat16.
    """
    casts: dict[Hashable, Tensor] = {}

    def pack(tensor: Tensor) -> Tensor:
        # A linear layer saves a transposed view of the cast.
        cast = tensor if tensor._base is None else tensor._base
        weight = _weight_behind(cast)
        if weight is None:
            return tensor.detach()
        first = casts.setdefault((id(weight), cast.dtype, cast.stride()), cast.detach())
        return first.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return saved_tensors_hooks(pack, lambda tensor: tensor)


def _weight_behind(tensor: Tensor) -> Tensor | None:
    """Returns the trained weight of which a tensor is a cast, if it is one."""
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return None
    source = node.next_functions[0][0]
    return getattr(source, "variable", None)
