"""Attention over a prefix tree, a block of queries at a time, on stock torch kernels."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from rollq.pipeline.models.fast_path.tree import PrefixTree

# The name under which transformers knows `_attention`.
FAST_ATTENTION = "rollq"
QUERIES_PER_BLOCK = 256
# CUDA's kernel copies a mask whose rows are not aligned, once for every layer.
MASK_ALIGNMENT = 16

# (query, key, value, mask) to output: attention with one layer's scale and soft cap.
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class Layout(Protocol):
    """An arrangement of tokens in one sequence, which knows the keys that each query sees."""

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, window: int | None, kernel: Kernel
    ) -> Tensor:
        """Computes one layer's attention. `q`, `k`, `v` and the result are [heads, tokens, dim].

        `k` and `v` may have fewer heads than `q`. `window` is the layer's sliding window, if any.
        """


class TreeLayout:
    """The layout of a prefix tree, in which each node sees itself and its ancestors.

    A block of queries is given only its own ancestors' keys, so the cost is not the square of the
    tree's size.
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        size = len(tree.tokens)
        # For each block, the nodes of its queries and the nodes of its keys.
        self._blocks: list[tuple[Tensor, Tensor]] = []
        for start in range(0, size, QUERIES_PER_BLOCK):
            queries = np.arange(start, min(start + QUERIES_PER_BLOCK, size))
            # An ancestor from before the block is an ancestor of the block's first node too.
            earlier_ancestors = np.flatnonzero(tree.subtree_ends[:start] > start)
            keys = np.concatenate([earlier_ancestors, queries])
            self._blocks.append((torch.tensor(queries).to(device), torch.tensor(keys).to(device)))
        self._key_nodes = torch.cat([keys for _, keys in self._blocks])
        self._subtree_ends = torch.tensor(tree.subtree_ends, device=device)
        self._positions = torch.tensor(tree.positions, device=device)
        # Each block's mask, by sliding window. The layers with that window share them.
        self._masks: dict[int | None, list[Tensor]] = {}

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, window: int | None, kernel: Kernel
    ) -> Tensor:
        if window not in self._masks:
            self._masks[window] = [self._mask(*block, window, v.dtype) for block in self._blocks]
        key_heads = len(k)
        key_counts = [len(keys) for _, keys in self._blocks]
        # Key heads become the batch, so the query heads that share one need no copy of it.
        # For each block: [key heads, query heads of each, queries, dim].
        queries = q.unflatten(0, (key_heads, -1)).split(QUERIES_PER_BLOCK, dim=2)
        # For each block: [key heads, 1, keys, dim].
        keys = k.index_select(1, self._key_nodes).unsqueeze(1).split(key_counts, dim=2)
        values = v.index_select(1, self._key_nodes).unsqueeze(1).split(key_counts, dim=2)
        outputs = list(map(kernel, queries, keys, values, self._masks[window]))
        return torch.cat(outputs, dim=2).flatten(0, 1)

    def _mask(
        self, queries: Tensor, keys: Tensor, window: int | None, dtype: torch.dtype
    ) -> Tensor:
        """Returns one block's mask, [queries, keys], from the nodes of its queries and keys."""
        query_column = queries[:, None]
        # A query sees the keys in whose subtree it lies.
        visible = (keys <= query_column) & (query_column < self._subtree_ends[keys])
        if window:
            in_window = self._positions[query_column] - self._positions[keys] < window
            visible = visible & in_window
        return additive_mask(visible, dtype)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns 0 where a key is visible and -inf elsewhere, with each row aligned in memory."""
    *rows, width = visible.shape
    padding = -width % MASK_ALIGNMENT
    aligned = torch.zeros((*rows, width + padding), dtype=dtype, device=visible.device)
    return aligned[..., :width].masked_fill_(~visible, -torch.inf)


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
    """Computes attention for a transformers layer, over the layout that the model was given.

    It takes tensors of [1, heads, tokens, dim], and returns [1, tokens, heads, dim].
    """

    def kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        if softcap:
            scores = torch.tanh(q @ k.mT * (scaling / softcap)) * softcap + mask
            return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v
        heads = q.shape[1]
        k = k.expand(-1, heads, -1, -1)
        v = v.expand(-1, heads, -1, -1)
        return nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scaling)

    # Under autocast the rotary embedding leaves queries and keys in float32.
    q = query[0].to(value.dtype)
    k = key[0].to(value.dtype)
    v = value[0]
    output = layout.attend(module, q, k, v, sliding_window, kernel)
    return output.transpose(0, 1)[None], None


AttentionInterface.register(FAST_ATTENTION, _attention)
