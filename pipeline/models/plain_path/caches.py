"""Joins transformers' caches into the cache of one batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
)

# Exactly these, as a subclass may keep more than is joined here.
KNOWN_LAYERS = (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
)


def can_join(cache: Any) -> bool:
    """Whether a cache holds only keys, values, and convolutions' and recurrences' states."""
    if type(cache) is not DynamicCache or vars(cache).keys() != vars(DynamicCache()).keys():
        return False
    return all(type(layer) in KNOWN_LAYERS for layer in cache.layers)


def has_keys(cache: DynamicCache) -> bool:
    """Whether any layer attends to earlier tokens, and so needs a mask to hide padding."""
    return any(isinstance(layer, DynamicLayer) for layer in cache.layers)


def join(caches: Sequence[DynamicCache], width: int) -> DynamicCache:
    """Moves the caches' rows into the first, padded on the left to `width`, the longest's length.

    Each prompt has run alone, so no padding has ever entered a recurrent state.
    """
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        _join_layers(layers, width)
    return caches[0]


def _join_layers(layers: Sequence[Any], width: int) -> None:
    first = layers[0]
    if isinstance(first, DynamicSlidingWindowLayer):
        first.cumulative_length = width
    if isinstance(first, DynamicLayer) and first.is_initialized:
        first.keys = _padded([layer.keys for layer in layers], width)
        first.values = _padded([layer.values for layer in layers], width)
        # Freed a layer at a time, so that the whole cache is never in memory twice.
        for layer in layers[1:]:
            layer.keys = layer.values = None
    if isinstance(first, LinearAttentionLayer):
        for name in ("conv_states", "recurrent_states"):
            states = getattr(first, name)
            for index in [index for index, state in states.items() if state is not None]:
                states[index] = torch.cat([getattr(layer, name)[index] for layer in layers])


def _padded(parts: Sequence[Tensor], width: int) -> Tensor:
    """Concatenates tensors of [rows, heads, tokens, dim], with zeros before the shorter ones.

    What lies before the last `width` tokens is the padding of a row that has left, and is cut off.
    """
    longest = min(width, max(part.shape[-2] for part in parts))
    pad = torch.nn.functional.pad
    return torch.cat([pad(part, (0, 0, longest - part.shape[-2], 0)) for part in parts])
