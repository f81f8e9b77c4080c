"""A linear layer for x86 CPUs that multiplies with oneDNN, where torch would use MKL.

The operations are private to torch. Where they are missing or do not apply, the layer is torch's.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

# A call costs more than it gains for a smaller matrix.
LEAST_WEIGHTS = 2**16
# Packing the weights takes as long as it saves in about half so many tokens.
LEAST_TOKENS_TO_PACK = 32
# A packed copy doubles the weights' memory.
MOST_WEIGHTS_TO_PACK = 10**9


class CpuLinear(nn.Linear):
    """A linear layer whose float32 products on a CPU are oneDNN's."""

    # The weight in the order in which oneDNN reads it, while a decoder has one.
    packed: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if not (_is_for_onednn(input) and _is_for_onednn(weight)):
            return super().forward(input)
        if torch.is_grad_enabled():
            output = _product_with_gradient(input, weight)
        else:
            output = _product(input, weight if self.packed is None else self.packed)
        return output if self.bias is None else output + self.bias


class PackedWeights:
    """A packed copy of a model's weights, where that pays for decoding so many tokens."""

    def __init__(self, model: nn.Module, rows: int, new_tokens: int) -> None:
        layers = [module for module in model.modules() if isinstance(module, CpuLinear)]
        pays = pays_to_pack(sum(layer.weight.numel() for layer in layers), new_tokens)
        self._packed = {
            layer: torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), rows)
            for layer in layers
            if pays and _is_for_onednn(layer.weight)
        }

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Has the layers multiply by the copy, which is only right until their weights change."""
        try:
            for layer, packed in self._packed.items():
                vars(layer)["packed"] = packed
            yield
        finally:
            for layer in self._packed:
                vars(layer).pop("packed", None)


def pays_to_pack(weights: int, new_tokens: int) -> bool:
    return new_tokens >= LEAST_TOKENS_TO_PACK and weights <= MOST_WEIGHTS_TO_PACK


def speed_up_linear_layers(model: nn.Module) -> None:
    """Turns each large plain linear layer on the CPU into a `CpuLinear`, in place."""
    for module in model.modules():
        if type(module) is nn.Linear and _gains(module.weight):
            module.__class__ = CpuLinear


def _gains(weight: Tensor) -> bool:
    return weight.is_cpu and weight.numel() >= LEAST_WEIGHTS and _has_onednn()


@functools.cache
def _has_onednn() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    operations = ("_linear_pointwise", "_reorder_linear_weight")
    return is_x86 and all(hasattr(torch.ops.mkldnn, name) for name in operations)


def _is_for_onednn(tensor: Tensor) -> bool:
    is_float32 = tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_float32 and tensor.is_cpu and tensor.numel() > 0


def _product(rows: Tensor, weight: Tensor) -> Tensor:
    """Returns rows · weightᵀ."""
    linear = torch.ops.mkldnn._linear_pointwise.default
    product: Tensor = linear(rows, weight, None, "none", [], "")
    return product


class _Product(torch.autograd.Function):
    """`_product` with its gradients."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        needs_rows, needs_weight = ctx.needs_input_grad
        ctx.save_for_backward(rows if needs_weight else None, weight if needs_rows else None)
        return _product(rows, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        of_rows = None if weight is None else _product(gradient, weight.T)
        # oneDNN would first copy the gradient into its transpose, and be no faster.
        of_weight = None if rows is None else gradient.flatten(0, -2).T @ rows.flatten(0, -2)
        return of_rows, of_weight


_product_with_gradient: Callable[[Tensor, Tensor], Tensor] = _Product.apply
