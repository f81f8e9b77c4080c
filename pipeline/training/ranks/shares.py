"""Shares rollouts out among ranks. Every rank works out the same shares, with no message."""

import bisect
import itertools
from collections.abc import Sequence

from rollq.pipeline.system.memory import Cost, Item, next_micro_batch


def share_out(
    items: Sequence[Item], ranks: int, limit: int, cost: Cost[Item]
) -> list[list[tuple[Sequence[Item], int]]]:
    """Returns equally many micro-batches for each rank, with their sizes. Some may be empty.

    A rank gets consecutive items, so that a shared prefix mostly stays in one place.
    """
    shares = [_micro_batches(run, limit, cost) for run in _equal_runs(items, ranks, cost)]
    rounds = max(len(share) for share in shares)
    empty = (items[:0], 0)
    return [share + [empty] * (rounds - len(share)) for share in shares]


def _equal_runs(items: Sequence[Item], count: int, cost: Cost[Item]) -> list[Sequence[Item]]:
    """Cuts the items into so many consecutive runs, of about equal cost."""
    costs = list(map(cost, [None, *items], items))
    # With the costs laid end to end, an item belongs to the run that its middle falls in.
    ends = itertools.accumulate(costs)
    middles = [end - own / 2 for end, own in zip(ends, costs, strict=True)]
    starts = [bisect.bisect_left(middles, sum(costs) * run / count) for run in range(count)]
    return [items[start:end] for start, end in itertools.pairwise([*starts, len(items)])]


def _micro_batches(
    items: Sequence[Item], limit: int, cost: Cost[Item]
) -> list[tuple[Sequence[Item], int]]:
    """Cuts the items into micro-batches that fit the limit, each with its size."""
    micro_batches = []
    start = 0
    while start < len(items):
        end, size = next_micro_batch(items, start, limit, cost)
        micro_batches.append((items[start:end], size))
        start = end
    return micro_batches
