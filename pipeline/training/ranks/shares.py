"""Shares examples out among ranks, in rounds of one micro-batch for each rank.

The ranks gather every layer together, so a round takes as long as its slowest micro-batch.
Every rank works out the same rounds, with no message.
"""

import bisect
import heapq
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from rollq.pipeline.models.tokens import Tokens
from rollq.pipeline.system.memory import Cost

# Rollouts that a micro-batch never splits.
Example = Sequence[Tokens]

# A layer has about 12 * width**2 weights, each of which takes one product a token, and attention
# takes 2 * width for each key. So a token's cost doubles at a position of 6 * width.
KEYS_PER_WIDTH = 6


class Share(NamedTuple):
    """One rank's micro-batch in one round, which may be empty."""

    indices: list[int]
    tokens: int
    # The time that it takes, in tokens that attend to nothing.
    work: int


def share_out(
    examples: Sequence[Example], ranks: int, limit: int, added_tokens: Cost[Tokens], width: int
) -> list[list[Share]]:
    """Returns the rounds for examples that are sorted by their ids, the heaviest round first.

    No micro-batch of several examples has more than `limit` tokens. `width` is the model's.
    """
    sizes = _Sizes(examples, added_tokens, width)
    slots = ranks * math.ceil(len(_runs(sizes, limit, math.inf)) / ranks)
    # The first keeps shared prefixes together, and the second is more even.
    cuts = [_even_runs(sizes, limit, slots), _heaviest_first(sizes, slots)]
    plans = []
    for cut in cuts:
        assert len(cut) == slots, "an example would be in no round"
        shares = sorted(map(sizes.share_of, cut), key=lambda share: -share.work)
        if all(share.tokens <= limit or len(share.indices) == 1 for share in shares):
            plans.append([shares[start : start + ranks] for start in range(0, slots, ranks)])
    return min(plans, key=lambda rounds: sum(slowest.work for slowest, *_ in rounds))


class _Sizes:
    """The tokens and the work that examples add to a micro-batch."""

    def __init__(self, examples: Sequence[Example], added_tokens: Cost[Tokens], width: int) -> None:
        self._examples = examples
        self._added_tokens = added_tokens
        self._keys_per_token = KEYS_PER_WIDTH * width
        indices = range(len(examples))
        # For each example, as a micro-batch's first, and after the example before it.
        self.alone = [self._added(None, index) for index in indices]
        self.in_run = list(map(self._added, [None, *indices], indices))

    def share_of(self, indices: list[int]) -> Share:
        added = list(map(self._added, [None, *indices], indices))
        return Share(indices, sum(tokens for tokens, _ in added), sum(work for _, work in added))

    def _added(self, previous: int | None, index: int) -> tuple[int, int]:
        """Returns the tokens and the work that an example adds after another, or after none."""
        tokens = work = 0
        before = None if previous is None else self._examples[previous][-1]
        for earlier, rollout in itertools.pairwise([before, *self._examples[index]]):
            assert rollout is not None
            added = self._added_tokens(earlier, rollout)
            # The added tokens are the last of its segments, and each attends to all before it.
            length = max(len(one.prompt_ids) + len(one.response_ids) for one in rollout.segments)
            mean_keys = length - min(added, length) // 2
            tokens += added
            work += added + added * mean_keys // self._keys_per_token
        return tokens, work


def _runs(sizes: _Sizes, limit: int, most_work: float) -> list[list[int]]:
    """Cuts the examples into the fewest consecutive runs within both bounds, or of one example."""
    runs: list[list[int]] = []
    tokens = work = 0
    for index, (added_tokens, added_work) in enumerate(sizes.in_run):
        tokens += added_tokens
        work += added_work
        if not runs or tokens > limit or work > most_work:
            runs.append([])
            tokens, work = sizes.alone[index]
        runs[-1].append(index)
    return runs


def _even_runs(sizes: _Sizes, limit: int, slots: int) -> list[list[int]]:
    """Cuts the examples into so many consecutive runs, with the heaviest as light as can be."""
    bounds = range(sum(work for _, work in sizes.alone))
    lowest = bisect.bisect_left(
        bounds, True, key=lambda bound: len(_runs(sizes, limit, bound)) <= slots
    )
    runs = _runs(sizes, limit, lowest)
    return runs + [[] for _ in range(slots - len(runs))]


def _heaviest_first(sizes: _Sizes, slots: int) -> list[list[int]]:
    """Deals the examples out, the heaviest first, each to the micro-batch with the least work."""
    works = [work for _, work in sizes.alone]
    micro_batches: list[list[int]] = [[] for _ in range(slots)]
    loads = [(0, slot) for slot in range(slots)]
    for index in sorted(range(len(works)), key=lambda index: -works[index]):
        load, slot = loads[0]
        micro_batches[slot].append(index)
        heapq.heapreplace(loads, (load + works[index], slot))
    return [sorted(indices) for indices in micro_batches]
