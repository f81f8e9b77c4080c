"""An output layer whose product stays in float32, for `model.head_dtype`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rollq.schemas.errors import RollqError


class Float32Linear(nn.Linear):
    """A linear layer that multiplies bfloat16 numbers, and leaves their sums in float32.

    Master weights are rounded first, so it multiplies what vLLM does with `head_dtype: float32`.
    """

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            rows = input.reshape(-1, self.in_features).bfloat16()
            output = _float32_product(rows, self.weight.bfloat16())
            if self.bias is not None:
                output = output + self.bias.bfloat16()
        return output.view(*input.shape[:-1], self.out_features)


class _Float32Product(torch.autograd.Function):
    """rows · weightᵀ in float32. Its gradients are bfloat16 products, like any other layer's."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        if rows.is_cuda:
            # As fast as a bfloat16 product, which sums in float32 too. Only CUDA has it.
            return torch.mm(rows, weight.T, out_dtype=torch.float32)
        return rows.float() @ weight.float().T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        gradient = gradient.bfloat16()
        needs_rows, needs_weight = ctx.needs_input_grad
        return (
            gradient @ weight if needs_rows else None,
            gradient.T @ rows if needs_weight else None,
        )


_float32_product: Callable[[Tensor, Tensor], Tensor] = _Float32Product.apply


def multiply_in_float32(head: Any) -> None:
    """Turns an output head, or the layer under its adapter, into a `Float32Linear` in place."""
    layer = head.get_base_layer() if hasattr(head, "get_base_layer") else head
    if isinstance(layer, Float32Linear):
        return
    if not isinstance(layer, nn.Linear) or hasattr(layer.weight, "quant_state"):
        raise RollqError(
            "model.head_dtype: float32 needs an output head that is an unquantised linear layer, "
            f"and this model's is a {type(layer).__name__}. Set it to auto."
        )
    layer.__class__ = Float32Linear
