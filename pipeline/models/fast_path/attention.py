"""Attention over a prefix tree, a block of queries at a time, on stock torch kernels."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from rollq.pipeline.models.fast_path.tree import PrefixTree

FAST_ATTENTION = "rollq"
QUERIES_PER_BLOCK = 256
# CUDA's kernel copies a mask whose rows are not aligned, once for every layer.
MASK_ALIGNMENT = 16

# (query, key, value, mask) to output: attention with one layer's scale and soft cap.
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class Layout(Protocol):
    """Knows which keys each query sees. Tensors are [heads, tokens, dim]."""

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, window: int | None, kernel: Kernel
    ) -> Tensor: ...


class TreeLayout:
    """A block of nodes sees only its own ancestors, so the cost is not the square of the tree."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        size, ends = len(tree.tokens), tree.subtree_ends
        self._blocks: list[tuple[Tensor, Tensor]] = []
        for start in range(0, size, QUERIES_PER_BLOCK):
            queries = np.arange(start, min(start + QUERIES_PER_BLOCK, size))
            # An ancestor from before the block is an ancestor of the block's first node too.
            keys = np.concatenate([np.flatnonzero(ends[:start] > start), queries])
            self._blocks.append((torch.tensor(queries).to(device), torch.tensor(keys).to(device)))
        self._keys = torch.cat([keys for _, keys in self._blocks])
        self._subtree_ends = torch.tensor(ends, device=device)
        self._positions = torch.tensor(tree.positions, device=device)
        self._masks: dict[int | None, list[Tensor]] = {}

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, window: int | None, kernel: Kernel
    ) -> Tensor:
        if window not in self._masks:
            self._masks[window] = [self._mask(*block, window, v.dtype) for block in self._blocks]
        key_counts = [len(keys) for _, keys in self._blocks]
        # Key heads become the batch, so the query heads that share one need no copy of it.
        queries = q.unflatten(0, (len(k), -1)).split(QUERIES_PER_BLOCK, dim=2)
        keys = k.index_select(1, self._keys).unsqueeze(1).split(key_counts, dim=2)
        values = v.index_select(1, self._keys).unsqueeze(1).split(key_counts, dim=2)
        outputs = list(map(kernel, queries, keys, values, self._masks[window]))
        return torch.cat(outputs, dim=2).flatten(0, 1)

    def _mask(
        self, queries: Tensor, keys: Tensor, window: int | None, dtype: torch.dtype
    ) -> Tensor:
        column = queries[:, None]
        visible = (keys <= column) & (column < self._subtree_ends[keys])
        if window:
            visible &= self._positions[column] - self._positions[keys] < window
        return additive_mask(visible, dtype)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    *rows, width = visible.shape
    padded = (*rows, width + -width % MASK_ALIGNMENT)
    mask = torch.zeros(padded, dtype=dtype, device=visible.device)[..., :width]
    return mask.masked_fill_(~visible, -torch.inf)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """What a transformers layer calls, with tensors of [1, heads, tokens, dim]."""

    def kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        if softcap:
            scores = torch.tanh(q @ k.mT * (scaling / softcap)) * softcap + mask
            return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v
        k, v = (tensor.expand(-1, q.shape[1], -1, -1) for tensor in (k, v))
        return nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scaling)

    # Under autocast the rotary embedding leaves queries and keys in float32.
    q, k, v = query[0].to(value.dtype), key[0].to(value.dtype), value[0]
    return layout.attend(module, q, k, v, sliding_window, kernel).transpose(0, 1)[None], None


AttentionInterface.register(FAST_ATTENTION, _attention)
