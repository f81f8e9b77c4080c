"""Reads the quantised tensors of FP8, MXFP4 and 4-bit bitsandbytes checkpoints as plain ones."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from rollq.pipeline.models.weights.four_bit import FourBit, from_stored
from rollq.schemas.errors import RollqError

# A quantised tensor is stored in parts, whose names are its own with an ending.
PART = re.compile(
    r"(?P<name>.+?)(?P<ending>"
    r"_scale_inv|(?<=\.weight)_scale"  # FP8
    r"|(?<=_proj)_(?:blocks|scales)"  # MXFP4
    r"|(?<=\.weight)\.(?:(?:nested_)?(?:absmax|quant_map)|quant_state\.\w+)"  # bitsandbytes
    r")"
)
# These serve kernels that also quantise activations or the cache.
ACTIVATION_SCALE = re.compile(r"[._](activation_scale|input_scale|[kv]_scale|kv_scale)$")

# The parts of one tensor, by their endings. A plain tensor's only part has the empty ending.
Parts = dict[str, Tensor]


def endings_by_tensor(stored_names: Collection[str]) -> dict[str, list[str]]:
    """Groups the names in a checkpoint's files by the plain tensor that they make up."""
    endings = defaultdict(list)
    for stored_name in stored_names:
        part = PART.fullmatch(stored_name)
        if part:
            endings[part["name"]].append(part["ending"])
        else:
            endings[stored_name].append("")
    if all(found == [""] for found in endings.values()):
        return dict(endings)
    return {name: found for name, found in endings.items() if not ACTIVATION_SCALE.search(name)}


def is_four_bit(endings: Collection[str]) -> bool:
    return ".absmax" in endings


def as_four_bit(parts: Parts) -> FourBit:
    return from_stored(parts[""], {ending: part for ending, part in parts.items() if ending})


def dequantise(name: str, parts: Parts, fp8_block: Sequence[int] | None) -> Tensor:
    """Returns the tensor that some parts stand for, with no rounding beyond float32's."""
    if is_four_bit(parts):
        return as_four_bit(parts).dequantise(torch.float32)
    if set(parts) == {"_blocks", "_scales"}:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        # bfloat16 holds each of these numbers exactly.
        return convert_moe_packed_tensors(parts["_blocks"], parts["_scales"])
    values = parts.get("")
    scales = parts.get("_scale_inv", parts.get("_scale"))
    is_fp8 = values is not None and values.is_floating_point() and values.itemsize == 1
    if values is not None and len(parts) == 1 and not is_fp8:
        return values
    if values is None or scales is None or not (is_fp8 and scales.is_floating_point()):
        raise _unknown_format(name)
    return values.float() * _scale_of_each(name, scales.float(), values.shape, fp8_block)


def _scale_of_each(
    name: str, scales: Tensor, shape: torch.Size, block: Sequence[int] | None
) -> Tensor:
    """Spreads the scales of a whole matrix, of its rows or of its blocks over its entries."""
    if scales.numel() == 1:
        return scales.reshape(())
    if scales.ndim != len(shape):
        raise _unknown_format(name)
    for index, dimension in enumerate((-2, -1)):
        length = shape[dimension]
        count = scales.shape[dimension]
        # The last block may be short, so its size cannot always be told from the counts.
        size = block[index] if block else length // count
        if math.ceil(length / size) != count:
            raise _unknown_format(name)
        scales = scales.repeat_interleave(size, dimension).narrow(dimension, 0, length)
    return scales


def _unknown_format(name: str) -> RollqError:
    return RollqError(
        f"the checkpoint's {name} is quantised in a way that rollq cannot undo. Use the model's "
        "unquantised checkpoint."
    )
