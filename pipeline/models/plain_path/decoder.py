"""Decodes on the plain path, with as many sequences in each forward pass as is exact."""

import copy
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rollq.pipeline.models.output_head import Indices
from rollq.pipeline.models.plain_path.architectures import (
    PADDED_MODEL_TYPES,
    cache_name,
    rope_limits,
)
from rollq.pipeline.models.plain_path.caches import can_join, has_keys, join

if TYPE_CHECKING:
    from rollq.pipeline.models.plain_path.policy import PlainPolicy

# A prompt that joins is padded to the batch's longest row, which costs too much beyond this.
WIDEST_TO_JOIN = 2048


class Batch(NamedTuple):
    """Sequences that share a cache and a forward pass, each in a row."""

    slots: list[int]
    # [rows, the longest's length], padded on the left.
    tokens: Indices
    lengths: Indices
    # None for a model that has to run from the start each time.
    cache: Any
    # [rows, width]: what the head makes each row's next logits of.
    states: Tensor


class PlainDecoder:
    """The plain path's `Decoder`, which runs each prompt alone, and then joins their caches."""

    logits: Tensor

    def __init__(
        self, policy: "PlainPolicy", prompts: Sequence[ArrayLike], new_tokens: int
    ) -> None:
        self._policy = policy
        self._cache_name = cache_name(policy.model, policy.config)
        self._rope_limits = rope_limits(policy.config)
        self._can_pad = policy.config.model_type in PADDED_MODEL_TYPES
        self._new_tokens = new_tokens
        self._batches: list[Batch] = []
        self.add(prompts)

    @property
    def can_add(self) -> bool:
        batch = self._batches[0]
        if not self._can_pad or self._rope_limits or not can_join(batch.cache):
            return False
        return batch.lengths.max() <= WIDEST_TO_JOIN or not has_keys(batch.cache)

    def add(self, prompts: Sequence[ArrayLike]) -> None:
        batches = list(self._batches)
        first_slot = sum(len(batch.slots) for batch in batches)
        for slot, prompt in enumerate(prompts, first_slot):
            tokens = np.array([prompt], dtype=np.int64)
            batches.append(self._run([slot], tokens, np.array([tokens.size]), None))
        companions: dict[Hashable, list[Batch]] = defaultdict(list)
        for batch in batches:
            companions[self._kind(batch)].append(batch)
        self._finish([_joined(alike) for alike in companions.values()])

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        children = defaultdict(list)
        for slot, parent in enumerate(parents):
            children[parent].append(slot)
        batches = []
        for batch in self._batches:
            # By new slot, the row that it continues.
            rows = {slot: row for row, old in enumerate(batch.slots) for slot in children[old]}
            for slots, cache in _forks(batch, rows):
                kept = [rows[slot] for slot in slots]
                grown = np.column_stack([batch.tokens[kept], [tokens[slot] for slot in slots]])
                batches.append(self._run(slots, grown, batch.lengths[kept] + 1, cache))
        self._finish(batches)

    def _kind(self, batch: Batch) -> Hashable:
        """Returns a key that is equal for the prompts that can share a batch."""
        if not can_join(batch.cache):
            return "alone", batch.slots[0]
        length = int(batch.lengths[0])
        longest = length + self._new_tokens
        # Past its limit a rotary embedding follows the batch's longest row.
        rope_may_change = any(longest > limit for limit in self._rope_limits.values())
        return ("padded",) if self._can_pad and not rope_may_change else ("of length", length)

    def _run(self, slots: list[int], tokens: Indices, lengths: Indices, cache: Any) -> Batch:
        """Runs the last token of each row after the cache, or all of them if there is none."""
        width = tokens.shape[1]
        # One token past its limit, longrope turns every earlier token by other angles too.
        if cache is None or width - 1 == self._rope_limits.get("longrope"):
            result = self._policy.run_body(tokens, "last state", use_cache=bool(self._cache_name))
        else:
            assert self._cache_name
            options = {self._cache_name: cache}
            if self._can_pad and has_keys(cache):
                options |= self._placement(lengths, width)
            result = self._policy.run_body(tokens[:, -1:], "last state", use_cache=True, **options)
        cache = result.output.get(self._cache_name)
        # A copy, or it would keep all of a prompt's states alive.
        return Batch(slots, tokens, lengths, cache, result.states[:, -1].clone())

    def _placement(self, lengths: Indices, width: int) -> dict[str, Tensor]:
        """Returns the position of each row's last token, and a mask if any row is padded."""
        column = self._policy.tensor(lengths[:, None])
        placement = {"position_ids": column - 1}
        if lengths.min() < width:
            placement["attention_mask"] = (
                torch.arange(width, device=column.device) >= width - column
            )
        return placement

    def _finish(self, batches: list[Batch]) -> None:
        """Keeps the batches, and computes the logits of all their rows in the order of slots."""
        self._batches = batches
        row_of_slot = np.argsort([slot for batch in batches for slot in batch.slots])
        states = torch.cat([batch.states for batch in batches])
        self.logits = self._policy.logits(states[self._policy.tensor(row_of_slot)])


def _joined(batches: list[Batch]) -> Batch:
    """Makes one batch of several, which is as wide as the longest of their rows."""
    if len(batches) == 1:
        return batches[0]
    lengths = np.concatenate([batch.lengths for batch in batches])
    width = int(lengths.max())
    tokens = [np.pad(batch.tokens, ((0, 0), (width, 0)))[:, -width:] for batch in batches]
    slots = [slot for batch in batches for slot in batch.slots]
    cache = join([batch.cache for batch in batches], width)
    states = torch.cat([batch.states for batch in batches])
    return Batch(slots, np.concatenate(tokens), lengths, cache, states)


def _forks(batch: Batch, rows: dict[int, int]) -> list[tuple[list[int], Any]]:
    """Returns the slots and the cache of each batch that continues these rows of a batch."""
    if not rows:
        return []
    if not can_join(batch.cache):
        # A forward pass writes into its cache, so siblings cannot share one.
        copies = [copy.deepcopy(batch.cache) for _ in range(len(rows) - 1)]
        return [([slot], cache) for slot, cache in zip(rows, [batch.cache, *copies], strict=True)]
    kept = list(rows.values())
    if kept != list(range(len(batch.slots))):
        batch.cache.reorder_cache(torch.tensor(kept, device=batch.states.device))
    return [(list(rows), batch.cache)]
