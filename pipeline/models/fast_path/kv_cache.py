"""The keys and values of sequences being decoded, written in place."""

import numpy as np
import torch
from torch import Tensor, nn

from rollq.pipeline.models.fast_path.attention import Layout
from rollq.pipeline.models.fast_path.kernels.block import Scoring
from rollq.pipeline.models.fast_path.tree import Indices, PrefixTree

# CUDA's kernel copies a mask whose rows are not aligned, once for every layer.
MASK_ALIGNMENT = 16


class SlotCache:
    """The `Layout` of decoding: first a tree of prompts, and then one token for each slot."""

    def __init__(
        self, tree: PrefixTree, prefill: Layout, slots: int, new_tokens: int, device: torch.device
    ) -> None:
        self._device = device
        self._prefill = prefill
        # How many positions each slot in use has filled.
        self._lengths: Indices = np.array([len(path) for path in tree.paths])
        longest = int(self._lengths.max())
        padded_paths = np.stack([np.pad(path, (0, longest - len(path))) for path in tree.paths])
        # The tree's node at each position of each prompt: [prompts, longest].
        self._prompt_nodes = torch.from_numpy(padded_paths).to(device)
        self._slots = slots
        self._capacity = longest + new_tokens
        # Each layer's cache: [slots, 2, key heads, capacity, dim], where the 2 are key and value.
        self._layers: dict[nn.Module, Tensor] = {}
        # The current token's masks, by sliding window.
        self._masks: dict[int | None, Tensor] = {}

    def advance(self, parents: list[int]) -> Indices:
        """Gives slot i the past of slot `parents[i]`, and returns where each next token goes."""
        moves = [(slot, parent) for slot, parent in enumerate(parents) if slot != parent]
        if moves:
            targets, sources = torch.tensor(moves, device=self._device).T
            used = int(self._lengths.max())
            for cache in self._layers.values():
                cache[targets, :, :, :used] = cache[sources, :, :, :used]
        positions = self._lengths[parents]
        self._lengths = positions + 1
        self._positions = torch.from_numpy(positions).to(self._device)
        self._live_slots = torch.arange(len(parents), device=self._device)
        self._masks.clear()
        return positions

    def attend(
        self,
        layer: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scoring: Scoring,
        sinks: Tensor | None,
    ) -> Tensor:
        # [tokens, 2, key heads, dim]. After the prompts, there is one token for each live slot.
        new = torch.stack([k, v], dim=1)
        if layer not in self._layers:
            self._store_prompts(layer, new)
            return self._prefill.attend(layer, q, k, v, scoring, sinks)
        cache = self._layers[layer]
        cache[self._live_slots, :, :, self._positions] = new
        live = len(self._lengths)
        used = int(self._lengths.max())
        if scoring.window not in self._masks:
            self._masks[scoring.window] = self._mask(used, scoring.window, v.dtype)
        mask = self._masks[scoring.window]
        # [live, key heads, used, dim]
        keys, values = cache[:live, :, :, :used].unbind(1)
        # The query heads that share a key head take the place of a sequence of queries:
        # [live, key heads, query heads of each, dim].
        queries = q.unflatten(1, (k.shape[1], -1))
        return _attend_to_cache(queries, keys, values, mask, scoring, sinks).flatten(1, 2)

    def _mask(self, used: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """Returns the mask of the positions that each slot's token sees: [live, 1, 1, used]."""
        distance = self._positions[:, None] - torch.arange(used, device=self._device)
        visible = (distance >= 0) & (distance < (window or used))
        return _aligned_mask(visible, dtype)[:, None, None]

    def _store_prompts(self, layer: nn.Module, nodes: Tensor) -> None:
        """Makes a layer's cache from the tree's keys and values, [nodes, 2, key heads, dim]."""
        _, _, heads, dim = nodes.shape
        prompts, longest = self._prompt_nodes.shape
        # Zeros, because a masked NaN would still spoil the sum.
        cache = nodes.new_zeros(self._slots, 2, heads, self._capacity, dim)
        self._layers[layer] = cache
        cache[:prompts, :, :, :longest] = nodes[self._prompt_nodes].permute(0, 2, 3, 1, 4)


def _attend_to_cache(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scoring: Scoring, sinks: Tensor | None
) -> Tensor:
    """Attends with torch's own kernel, unless there is a soft cap or sinks, which it lacks."""
    if not scoring.softcap and sinks is None:
        return nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scoring.scale)
    scores = scoring.scores((q @ k.mT).float()) + mask
    logsumexp = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        logsumexp = torch.logaddexp(logsumexp, sinks.float().view(q.shape[1], -1, 1))
    return (scores - logsumexp).exp().to(v.dtype) @ v


def _aligned_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns 0 where a key is visible and -inf elsewhere, with each row aligned in memory."""
    *rows, width = visible.shape
    padding = -width % MASK_ALIGNMENT
    aligned = torch.zeros((*rows, width + padding), dtype=dtype, device=visible.device)
    return aligned[..., :width].masked_fill_(~visible, -torch.inf)
