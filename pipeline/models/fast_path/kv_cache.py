"""The keys and values of sequences being decoded: each prompt's once, and each slot's own."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollq.pipeline.models.fast_path.attention import Layout
from rollq.pipeline.models.fast_path.kernels.block import Scoring
from rollq.pipeline.models.fast_path.tree import Indices, PrefixTree

# By layer: [2, prompts or slots, key heads, tokens, dim], where the 2 are key and value.
Caches = dict[nn.Module, Tensor]


class _Order(NamedTuple):
    """Where the rows of a token's attention go. A row is one key head of one slot."""

    # Each row's place in its layer's keys or values, seen as [slots * key heads * tokens, dim].
    in_cache: Tensor
    # The rows sorted by prompt and key head, equally many for each, and the way back from that.
    by_prompt: Tensor
    by_slot: Tensor


class SlotCache:
    """The `Layout` of decoding, in which each slot has one token, and is written to in place."""

    def __init__(self, slots: int, new_tokens: int, device: torch.device) -> None:
        self._slots = slots
        self._new_tokens = new_tokens
        self._device = device
        self._of_prompts: Caches = {}
        self._of_slots: Caches = {}
        self._prompt_lengths: Indices = np.zeros(0, dtype=np.int64)
        # For each slot in use: its prompt, and how many tokens of its own it has.
        self._prompt_of: Indices = np.zeros(0, dtype=np.int64)
        self._lengths: Indices = np.zeros(0, dtype=np.int64)
        # For the current token, by the number of key heads, and by that and the sliding window.
        self._orders: dict[int, _Order] = {}
        self._masks: dict[tuple[int, int | None], Tensor] = {}

    def add(self, tree: PrefixTree, prefill: Layout) -> Layout:
        """Gives each of a tree's prompts a slot, and returns the layout to run the tree with.

        The prompts that no slot has any more are dropped.
        """
        kept, prompt_of = np.unique(self._prompt_of, return_inverse=True)
        new_lengths = [len(path) for path in tree.paths]
        self._prompt_lengths = np.append(self._prompt_lengths[kept], new_lengths)
        self._prompt_of = np.append(prompt_of, np.arange(len(kept), len(self._prompt_lengths)))
        self._lengths = np.pad(self._lengths, (0, len(new_lengths)))
        longest = int(self._prompt_lengths.max())
        nodes = np.stack([np.pad(path, (0, longest - len(path))) for path in tree.paths])
        return _Prefill(prefill, self._of_prompts, self._tensor(kept), self._tensor(nodes))

    def advance(self, parents: list[int]) -> Indices:
        """Gives slot i the past of slot `parents[i]`, and returns each next token's position."""
        moves = [(slot, parent) for slot, parent in enumerate(parents) if slot != parent]
        used = int(self._lengths.max())
        if moves and used:
            targets, sources = torch.tensor(moves, device=self._device).T
            for cache in self._of_slots.values():
                cache[:, targets, :, :used] = cache[:, sources, :, :used]
        own_positions = self._lengths[parents]
        self._lengths = own_positions + 1
        self._prompt_of = self._prompt_of[parents]
        self._orders.clear()
        self._masks.clear()
        positions: Indices = self._prompt_lengths[self._prompt_of] + own_positions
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
        live, key_heads, dim = k.shape
        if layer not in self._of_slots:
            # Zeros, because a masked NaN would still spoil the sum.
            self._of_slots[layer] = k.new_zeros(2, self._slots, key_heads, self._new_tokens, dim)
        if key_heads not in self._orders:
            self._orders[key_heads] = self._order(key_heads)
        order = self._orders[key_heads]
        cache = self._of_slots[layer]
        cache.view(2, -1, dim).index_copy_(1, order.in_cache, torch.stack([k, v]).flatten(1, 2))
        used = int(self._lengths.max())
        # Each is [rows, tokens, dim].
        own_keys, own_values = cache.flatten(1, 2)[:, : live * key_heads, :used]
        prompt_keys, prompt_values = self._of_prompts[layer].flatten(1, 2)
        longest = prompt_keys.shape[1]
        kind = key_heads, scoring.window
        if kind not in self._masks:
            mask = self._mask(longest, used, scoring.window)
            self._masks[kind] = mask.repeat_interleave(key_heads, 0)[:, None]

        # The query heads that share a key head take the place of a sequence of queries.
        queries = q.view(live * key_heads, -1, dim)
        with torch.autocast(q.device.type, enabled=False):
            products = [_by_prompt(queries, prompt_keys.mT, order), _product(queries, own_keys.mT)]
            scores = scoring.scores(torch.cat(products, -1)).add_(self._masks[kind])
            of_prompt, of_own = _softmax(scores, sinks).to(v.dtype).split([longest, used], -1)
            output = _by_prompt(of_prompt, prompt_values, order).add_(_product(of_own, own_values))
        return output.to(v.dtype).view(q.shape)

    def _order(self, key_heads: int) -> _Order:
        # Each slot's place among those of its prompt.
        counts = np.zeros_like(self._prompt_lengths)
        places = np.zeros_like(self._prompt_of)
        for slot, prompt in enumerate(self._prompt_of):
            places[slot] = counts[prompt]
            counts[prompt] += 1
        # These are [live, key heads].
        heads = np.arange(key_heads)
        rows = np.arange(len(places))[:, None] * key_heads + heads
        in_cache = rows * self._new_tokens + self._lengths[:, None] - 1
        by_slot = (self._prompt_of[:, None] * key_heads + heads) * counts.max() + places[:, None]
        # A prompt with fewer slots is padded with row 0, whose products there are never read.
        by_prompt = np.zeros(len(counts) * key_heads * counts.max(), dtype=np.int64)
        by_prompt[by_slot] = rows
        return _Order(*(self._tensor(each.ravel()) for each in (in_cache, by_prompt, by_slot)))

    def _mask(self, longest: int, used: int, window: int | None) -> Tensor:
        """Returns 0 for each key that a slot sees and -inf for others: [live, keys].

        The keys are `longest` of its prompt's, and then `used` of its own.
        """
        prompt_lengths = self._tensor(self._prompt_lengths[self._prompt_of])[:, None]
        own_lengths = self._tensor(self._lengths)[:, None]
        # How many tokens of its part follow each key. It is negative for a key that is not there.
        in_prompt = prompt_lengths - 1 - torch.arange(longest, device=self._device)
        in_slot = own_lengths - 1 - torch.arange(used, device=self._device)
        visible = torch.cat([in_prompt, in_slot], 1) >= 0
        if window:
            visible &= torch.cat([in_prompt + own_lengths, in_slot], 1) < window
        return torch.where(visible, 0.0, -torch.inf)

    def _tensor(self, indices: Indices) -> Tensor:
        return torch.from_numpy(indices).to(self._device)


class _Prefill(NamedTuple):
    """The `Layout` of a tree of new prompts, which puts their keys and values in the caches."""

    tree_layout: Layout
    caches: Caches
    # The prompts in the caches that stay.
    kept: Tensor
    # The tree's node at each position of each new prompt: [prompts, longest].
    nodes: Tensor

    def attend(
        self,
        layer: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scoring: Scoring,
        sinks: Tensor | None,
    ) -> Tensor:
        cache = torch.stack([k, v])[:, self.nodes].transpose(2, 3)
        if layer in self.caches:
            earlier = self.caches[layer][:, self.kept]
            # A negative padding cuts off what only a dropped prompt had.
            earlier = nn.functional.pad(earlier, (0, 0, 0, cache.shape[3] - earlier.shape[3]))
            cache = torch.cat([earlier, cache], dim=1)
        self.caches[layer] = cache.contiguous()
        return self.tree_layout.attend(layer, q, k, v, scoring, sinks)


def _by_prompt(of_rows: Tensor, of_prompts: Tensor, order: _Order) -> Tensor:
    """Multiplies each of [rows, queries, n] by its own of [prompts * key heads, n, m].

    All slots of a prompt go into one product, which reads that prompt's keys or values once.
    """
    _, queries, n = of_rows.shape
    grouped = of_rows.index_select(0, order.by_prompt).view(len(of_prompts), -1, n)
    products = _product(grouped, of_prompts).view(len(order.by_prompt), queries, -1)
    return products.index_select(0, order.by_slot)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies batches of matrices, with a result in float32."""
    if left.is_cuda and left.dtype != torch.float32:
        # It spares a float32 copy of the cache. Only CUDA has it.
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Returns each key's weight, of [rows, queries, keys]."""
    if sinks is None:
        return scores.softmax(-1)
    rows, queries, _ = scores.shape
    sink_scores = sinks.float().repeat(rows * queries // len(sinks)).view(rows, queries, 1)
    return torch.cat([scores, sink_scores], -1).softmax(-1)[..., :-1]
