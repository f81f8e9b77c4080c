"""The keys and values of sequences being decoded, written in place."""

import numpy as np
import torch
from torch import Tensor, nn

from rollq.pipeline.models.fast_path.attention import Kernel, TreeLayout, additive_mask
from rollq.pipeline.models.fast_path.tree import Indices, PrefixTree


class SlotCache:
    """The `Layout` of decoding: first a tree of prompts, and then one token for each slot."""

    def __init__(self, tree: PrefixTree, slots: int, new_tokens: int, device: torch.device) -> None:
        self._device = device
        self._prefill = TreeLayout(tree, device)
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
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, window: int | None, kernel: Kernel
    ) -> Tensor:
        # [2, key heads, tokens, dim]. After the prompts, there is one token for each live slot.
        new = torch.stack([k, v])
        if layer not in self._layers:
            self._store_prompts(layer, new)
            return self._prefill.attend(layer, q, k, v, window, kernel)
        cache = self._layers[layer]
        cache[self._live_slots, :, :, self._positions] = new.permute(2, 0, 1, 3)
        live = len(self._lengths)
        used = int(self._lengths.max())
        if window not in self._masks:
            self._masks[window] = self._mask(used, window, v.dtype)
        # [live, key heads, used, dim]
        keys, values = cache[:live, :, :, :used].unbind(1)
        # The query heads that share a key head take the place of a sequence of queries:
        # [live, key heads, query heads of each, dim].
        queries = q.transpose(0, 1).unflatten(1, (len(k), -1))
        output = kernel(queries, keys, values, self._masks[window])
        return output.flatten(1, 2).transpose(0, 1)

    def _mask(self, used: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """Returns the mask of the positions that each slot's token sees: [live, 1, 1, used]."""
        distance = self._positions[:, None] - torch.arange(used, device=self._device)
        visible = (distance >= 0) & (distance < (window or used))
        return additive_mask(visible, dtype)[:, None, None]

    def _store_prompts(self, layer: nn.Module, nodes: Tensor) -> None:
        """Makes a layer's cache from the tree's keys and values, [2, key heads, nodes, dim]."""
        _, heads, _, dim = nodes.shape
        prompts, longest = self._prompt_nodes.shape
        # Zeros, because a masked NaN would still spoil the sum.
        cache = nodes.new_zeros(self._slots, 2, heads, self._capacity, dim)
        self._layers[layer] = cache
        cache[:prompts, :, :, :longest] = nodes[:, :, self._prompt_nodes].permute(2, 0, 1, 3, 4)
