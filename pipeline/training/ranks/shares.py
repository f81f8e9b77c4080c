"""Shares rollouts out among ranks. Every rank works out the same shares, with no message."""

import bisect
import itertools
from collections.abc import Sequence

from rollq.pipeline.system.memory import Cost, Item, next_micro_batch


def share_out(
    items: Sequence[Item], ranks: int, limit: int, cost: Cost[Item]
) -> list[list[tuple[Sequence[Item], int]]]:
    """For each rank, equally many micro-batches with their sizes. Some may be empty.

    A rank gets consecutive items, so that a shared prefix mostly stays in one place.
    """
    costs = list(map(cost, [None, *items], items))
    middles = [end - own / 2 for end, own in zip(itertools.accumulate(costs), costs, strict=True)]
    cuts = [bisect.bisect_left(middles, sum(costs) * rank / ranks) for rank in range(ranks)]
    shares = []
    for first, last in itertools.pairwise([*cuts, len(items)]):
        own, start, share = items[first:last], 0, []
        while start < len(own):
            end, size = next_micro_batch(own, start, limit, cost)
            share.append((own[start:end], size))
            start = end
        shares.append(share)
    rounds = max(map(len, shares))
    return [share + [(items[:0], 0)] * (rounds - len(share)) for share in shares]
