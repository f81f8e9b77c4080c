"""Makes the rounding of float32 master weights to bfloat16 unbiased.

A checkpoint's weights are exact bfloat16 numbers, so each master weight would start in the middle
of the interval that rounds to it, and no forward pass would see it move before it had crossed half
of that. Started at a random place in the interval instead, it rounds to the same number, and an
update of a tenth of the interval changes the rounded value one time in ten.
"""

import torch
from torch import Tensor, nn

from rollq.pipeline.models.sharding import local_part
from rollq.pipeline.seeds import derive_seed
from rollq.schemas.job import Job

# bfloat16 is a float32 without its low 16 bits.
LOW_BITS = 0xFFFF
# The most that can be added to those bits, either way, with no change in the rounded value.
LARGEST_OFFSET = 0x7FFF
# The hash takes several int64 temporaries for each weight.
WEIGHTS_AT_ONCE = 2**20
WORD = 2**32 - 1
# Odd, so that the product loses no bit of a word, and below 2**31, so that it fits an int64.
HASH_MULTIPLIER = 0x45D9F3B


def spread_master_weights(model: nn.Module, job: Job) -> None:
    """Moves each trained weight to a random place among the values that round to it.

    It does nothing unless the job is in bfloat16 with unbiased rounding. A weight's place depends
    on the job's seed and on the weight's name and index, and not on devices or shards.
    """
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            spread_master_weight(name, parameter.detach(), job)


def spread_master_weight(name: str, weight: Tensor, job: Job) -> None:
    """Does what `spread_master_weights` does, for one float32 tensor."""
    if job.model.dtype == "bfloat16" and job.train.rounding == "unbiased":
        part, first_index = local_part(weight)
        _spread(part, first_index, derive_seed("rounding", job.seed, name))


def _spread(weights: Tensor, first_index: int, seed: int) -> None:
    """Adds an offset to the bits of each weight that is an exact bfloat16 number, in place."""
    for chunk in weights.view(-1).split(WEIGHTS_AT_ONCE):
        indices = torch.arange(first_index, first_index + len(chunk), device=chunk.device)
        offsets = _hash(indices, seed) % (2 * LARGEST_OFFSET + 1) - LARGEST_OFFSET
        bits = chunk.view(torch.int32)
        # The others are spread already. Zero and infinity have no interval of this kind.
        is_centred = (bits & LOW_BITS == 0) & (chunk != 0) & chunk.isfinite()
        bits += torch.where(is_centred, offsets, 0).int()
        first_index += len(chunk)


def _hash(indices: Tensor, seed: int) -> Tensor:
    """Turns each index into 32 random bits. torch's generators differ by device and by shape."""
    low_word = _scramble((indices ^ seed) & WORD)
    return _scramble(low_word ^ (indices >> 32) ^ (seed >> 32))


def _scramble(words: Tensor) -> Tensor:
    for _ in range(2):
        words = (words ^ (words >> 16)) * HASH_MULTIPLIER & WORD
    return words ^ (words >> 16)
