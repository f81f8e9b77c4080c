"""Keeps the frozen weights of a QLoRA job in 4 bits, with bitsandbytes' kernels."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rollq.schemas.errors import RollqError

# So many weights in a row share one scale.
BLOCK = 64
INSTALL_ADVICE = "Install it with `pip install '.[qlora]'` in rollq's folder."


class FourBit(NamedTuple):
    """A matrix in 4 bits: two codes in each byte, and each block's largest magnitude."""

    packed: Tensor
    absmax: Tensor
    shape: tuple[int, ...]
    # What the 16 codes stand for: `nf4` or `fp4`.
    code: str = "nf4"
    block: int = BLOCK

    def state(self, dtype: torch.dtype) -> Any:
        """Describes the matrix to bitsandbytes."""
        return _bitsandbytes().functional.QuantState(
            self.absmax, self.shape, blocksize=self.block, quant_type=self.code, dtype=dtype
        )

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        if self.packed.is_meta:
            return torch.empty(self.shape, dtype=dtype, device="meta")
        matrix: Tensor = _bitsandbytes().functional.dequantize_4bit(self.packed, self.state(dtype))
        return matrix


def quantise(matrix: Tensor) -> FourBit:
    """Rounds a matrix to NF4, on the CPU so that trainer, sampler and export get the same codes."""
    packed, state = _bitsandbytes().functional.quantize_4bit(
        matrix.cpu().float(), blocksize=BLOCK, quant_type="nf4"
    )
    return FourBit(packed, state.absmax, tuple(matrix.shape))


def from_stored(packed: Tensor, state_parts: dict[str, Tensor]) -> FourBit:
    """Reads a matrix as bitsandbytes stores it, where the scales may be quantised in their turn."""
    functional = _bitsandbytes().functional
    state = functional.QuantState.from_dict(state_parts, torch.device("cpu"))
    absmax = state.absmax
    if state.nested:
        absmax = functional.dequantize_blockwise(absmax, state.state2) + state.offset
    codes = packed.view(torch.uint8).reshape(-1, 1)
    return FourBit(codes, absmax.float(), tuple(state.shape), state.quant_type, state.blocksize)


class FourBitLinear(nn.Linear):
    """A frozen linear layer whose weight is in 4 bits.

    bitsandbytes' own layer has a special kind of parameter, which it repacks when a CPU first runs
    it. This one has plain buffers, which move, load and count as any others do.
    """

    packed: Tensor
    absmax: Tensor

    def __init__(self, layer: nn.Linear, code: str) -> None:
        """Makes a layer of the same shape, whose buffers are yet to be filled."""
        nn.Module.__init__(self)
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.bias = layer.bias
        self._code = code
        self._dtype = layer.weight.dtype
        count = layer.weight.numel()
        new_empty = layer.weight.new_empty
        self.register_buffer("packed", new_empty(math.ceil(count / 2), 1, dtype=torch.uint8))
        self.register_buffer("absmax", new_empty(math.ceil(count / BLOCK), dtype=torch.float32))

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A dequantised copy of the weight, for code that reads it and never calls the layer."""
        return self._matrix().dequantise(self._dtype)

    def forward(self, input: Tensor) -> Tensor:
        state = self._matrix().state(self._dtype)
        output: Tensor = _bitsandbytes().matmul_4bit(
            input.to(self._dtype), self.packed, state, bias=self.bias
        )
        return output

    def _matrix(self) -> FourBit:
        return FourBit(self.packed, self.absmax, (self.out_features, self.in_features), self._code)


def put_in_four_bit_layers(model: nn.Module, names: Iterable[str], code: str) -> None:
    """Replaces the named linear layers of a model that has no weights yet."""
    for name in names:
        layer = model.get_submodule(name)
        assert isinstance(layer, nn.Linear)
        model.set_submodule(name, FourBitLinear(layer, code))


def _bitsandbytes() -> Any:
    try:
        import bitsandbytes
    except ImportError:
        raise RollqError(f"4-bit weights need bitsandbytes. {INSTALL_ADVICE}") from None
    return bitsandbytes
