"""How a step's rollouts are shared out in rounds, by counts alone."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollq.pipeline.models.tokens import Tokens, shared_prefix
from rollq.pipeline.training.ranks.shares import share_out

# Qwen3-8B's, with the weights of one of its layers.
WIDTH = 4096
LAYER_WEIGHTS = 193e6
LIMIT = 16_384
GROUP = 8


def added_tokens(previous, rollout):
    shared = shared_prefix(previous.input_ids, rollout.input_ids) if previous else 0
    return len(rollout.input_ids) - shared


def rounds_of(rollouts, ranks, limit=LIMIT):
    return share_out([[rollout] for rollout in rollouts], ranks, limit, added_tokens, WIDTH)


def long_tailed(count, prompt, median):
    """Returns groups of rollouts that share just their prompt, with log-normal lengths."""
    lengths = np.random.default_rng(0).lognormal(np.log(median), 1.0, count)
    return [
        Tokens(np.full(prompt, index // GROUP), np.full(int(length), index))
        for index, length in enumerate(lengths.clip(2, 16_000 - prompt))
    ]


def nodes(rollouts):
    """Returns the first and last position of each stretch that such rollouts run in one pass."""
    prompts = {rollout.prompt_ids[0]: len(rollout.prompt_ids) for rollout in rollouts}
    responses = [(len(rollout.prompt_ids), len(rollout.input_ids)) for rollout in rollouts]
    return [(0, length) for length in prompts.values()] + responses


def products(rollouts):
    """Counts a layer's multiplications in one pass over such rollouts."""
    return sum(
        (end - start) * LAYER_WEIGHTS + (end**2 - start**2) / 2 * 2 * WIDTH
        for start, end in nodes(rollouts)
    )


def busy_share(rollouts, rounds, ranks):
    """Returns the work that has to be done, over what the ranks have time for in these rounds."""
    time = sum(max(map(products, micro_batches)) for micro_batches in rounds)
    return products(rollouts) / (time * ranks)


def rounds_by_totals(rollouts, ranks):
    """Gives each rank a run of equally many tokens, which it cuts into micro-batches alone."""
    ends = np.cumsum(list(map(added_tokens, [None, *rollouts], rollouts)))
    by_rank = [[[]] for _ in range(ranks)]
    for rollout, end in zip(rollouts, ends, strict=True):
        own = by_rank[(end - 1) * ranks // ends[-1]]
        if sum(last - first for first, last in nodes([*own[-1], rollout])) > LIMIT:
            own.append([])
        own[-1].append(rollout)
    count = max(map(len, by_rank))
    return [[own[number] for own in by_rank if number < len(own)] for number in range(count)]


IDS = st.lists(st.integers(0, 1), min_size=1, max_size=5)


@given(st.lists(st.tuples(IDS, IDS), max_size=30), st.integers(1, 5), st.integers(0, 20))
def test_each_rollout_runs_once_in_a_micro_batch_that_fits(pairs, ranks, limit):
    rollouts = sorted((Tokens(*pair) for pair in pairs), key=lambda rollout: rollout.inputs)
    rounds = rounds_of(rollouts, ranks, limit)
    assert all(len(shares) == ranks and shares[0].indices for shares in rounds)
    shares = [share for shares in rounds for share in shares]
    assert sorted(index for share in shares for index in share.indices) == list(range(len(pairs)))
    for share in shares:
        inputs = [tuple(rollouts[index].inputs) for index in share.indices]
        prefixes = {ids[:end] for ids in inputs for end in range(1, len(ids) + 1)}
        assert share.tokens == len(prefixes)
        assert share.tokens <= limit or len(share.indices) == 1


@pytest.mark.parametrize(
    ("count", "prompt", "median", "ranks", "least"),
    [
        pytest.param(8192, 200, 1500, 8, 0.95, id="large-step"),
        pytest.param(512, 200, 3000, 8, 0.93, id="long-responses"),
        pytest.param(128, 200, 1000, 8, 0.85, id="two-rounds"),
        pytest.param(256, 4000, 100, 4, 0.80, id="long-prompts"),
    ],
)
def test_ranks_are_busier_than_with_equal_totals(count, prompt, median, ranks, least):
    rollouts = long_tailed(count, prompt, median)
    rounds = [
        [[rollouts[index] for index in share.indices] for share in shares]
        for shares in rounds_of(rollouts, ranks)
    ]
    busy = busy_share(rollouts, rounds, ranks)
    by_totals = busy_share(rollouts, rounds_by_totals(rollouts, ranks), ranks)
    print(f"busy: {busy:.0%}, and {by_totals:.0%} with equal totals")
    assert busy > max(least, by_totals)


def test_a_long_rollout_weighs_more_than_as_many_tokens_in_short_ones():
    lengths = [16_000, 16_000, *[100] * 320]
    rollouts = [Tokens([index], np.zeros(length)) for index, length in enumerate(lengths)]
    ((first, *others),) = rounds_of(rollouts, ranks=3, limit=10**6)
    by_tokens = sorted([first, *others], key=lambda share: share.tokens)
    assert [share.indices[0] < 2 for share in by_tokens] == [True, True, False]
    assert by_tokens[2].tokens > 1.2 * by_tokens[1].tokens
