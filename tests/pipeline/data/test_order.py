"""Which rows a job's steps take: epochs, mixes, and the resting of solved prompts."""

import json
import math
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollq.pipeline.data.dataset import write_dataset
from rollq.pipeline.data.order import Order
from rollq.pipeline.data.pass_rates import NO_RATES, PassRates
from rollq.pipeline.inputs import Findings, Inputs
from rollq.pipeline.seeds import permutation
from rollq.schemas.job import Job


def order_of(folder, sizes, per_step, weights=None, staleness=0, **data):
    """Returns the order of sources of these sizes. One without a weight is no mix."""
    entries = [{"path": f"{n}.jsonl", "weight": weight} for n, weight in enumerate(weights or [])]
    job = Job.model_validate(
        {
            "model": {"path": "some/model"},
            "data": {"train": entries or "train.jsonl", **data},
            "rewards": [{"type": "math"}],
            "train": {"prompts_per_step": per_step, "staleness": staleness},
        }
    )
    inputs = Inputs(job, Path(tempfile.mkdtemp(dir=folder)))
    write_dataset([(json.dumps({}).encode(), "")] * sum(sizes), inputs.train_file)
    inputs.write_findings(Findings(train_starts=[sum(sizes[:n]) for n in range(len(sizes))]))
    return Order(inputs, held_out=False)


def rows_of(order, steps, per_step, rates=NO_RATES):
    return [order.index_of(step, group, rates) for step in steps for group in range(per_step)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("orders")


@given(rows=st.integers(1, 9), per_step=st.integers(1, 5))
def test_every_epoch_takes_every_row_once(folder, rows, per_step):
    order = rows_of(order_of(folder, [rows], per_step), range(1, 19), per_step)
    assert sorted(order[:rows]) == sorted(order[rows : 2 * rows]) == list(range(rows))


def test_the_order_is_the_files_or_new_in_each_epoch(folder):
    assert rows_of(order_of(folder, [8], 4, shuffle=False), range(1, 5), 4) == [*range(8)] * 2
    shuffled = rows_of(order_of(folder, [8], 4), range(1, 5), 4)
    assert list(range(8)) != shuffled[:8] != shuffled[8:]
    # As stored jobs have it.
    assert shuffled == [*permutation(8, "epoch", 0, 0), *permutation(8, "epoch", 0, 1)]


@given(
    sources=st.lists(st.tuples(st.integers(1, 9), st.floats(0.01, 100)), min_size=2, max_size=6),
    per_step=st.integers(1, 12),
)
def test_each_source_has_its_share_of_every_step_and_its_rows_equally_often(
    folder, sources, per_step
):
    sizes, weights = zip(*sources, strict=True)
    order = order_of(folder, sizes, per_step, weights)
    owners = [n for n, size in enumerate(sizes) for _ in range(size)]
    shares = [per_step * weight / sum(weights) for weight in weights]
    uses = Counter()
    for step in range(1, 201):
        rows = rows_of(order, [step], per_step)
        uses.update(rows)
        counts = Counter(owners[row] for row in rows)
        for n, share in enumerate(shares):
            assert math.floor(share - 1e-9) <= counts[n] <= math.ceil(share + 1e-9)
    for n, share in enumerate(shares):
        own = [uses[row] for row, owner in enumerate(owners) if owner == n]
        assert max(own) - min(own) <= 1
        assert sum(own) == pytest.approx(200 * share, abs=3)


def test_without_weights_a_source_counts_by_its_size_and_else_by_1(folder):
    def first_sources_rows(weights):
        return sum(row < 30 for row in rows_of(order_of(folder, [30, 10], 8, weights), [1], 8))

    assert first_sources_rows([None, None]) == 6
    assert first_sources_rows([None, 3]) == 2
    assert first_sources_rows([1e308, 1e308]) == 4


def rates_after(*steps):
    """Takes, for each step, each row's outcomes as text in which 1 is a pass."""
    rates = NO_RATES
    for step, outcomes in enumerate(steps, start=1):
        rows = [row for row, text in outcomes.items() for _ in text]
        passes = [{"1": True, "0": False, "-": None}[c] for text in outcomes.values() for c in text]
        rates = rates.after(step, rows, passes)
    return rates


@pytest.mark.parametrize(
    ("history", "is_solved"),
    [
        (["11111111"], True),
        (["11111110"], False),
        (["1111----"], True),
        (["--------"], False),
        (["1", "1", "1"], False),
        (["1", "1", "1", "1"], True),
        (["11110000", "11111111"], False),
        (["11110000", "11111111", "11111111", "11111111"], True),
        (["11111111", "11110000"], False),
        (["0" * 16, "1" * 16], True),
    ],
)
def test_a_prompt_is_solved_by_its_recent_rollouts(tmp_path, history, is_solved):
    rates_after(*({7: text, 3: "00"} for text in history)).write(tmp_path)
    assert PassRates.read(tmp_path).solved_since(0, 0.9).tolist() == [7] * is_solved


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_solved_prompt_gives_its_turns_to_its_source_and_then_comes_back(folder, staleness):
    order = order_of(folder, [8, 8], 4, [1, 1], staleness, skip_solved=0.9, rest_epochs=3)
    rates = rates_after(dict.fromkeys([0, 1, 2, 3, 8], "1111"))
    first = 2 + staleness
    for step in range(first, first + 12):
        rows = rows_of(order, [step], 4, rates)
        assert not {0, 1, 2, 3, 8} & set(rows)
        assert (len(set(rows)), sum(row < 8 for row in rows)) == (4, 2)
        assert order.rested_fraction(step, rates) == 5 / 16
    later = range(first + 12, first + 24)
    assert rows_of(order, later, 4, rates) == rows_of(order, later, 4)


def test_a_step_is_filled_with_solved_prompts_if_there_are_no_others(folder):
    order = order_of(folder, [6], 4, skip_solved=0.9)
    rows = rows_of(order, [2], 4, rates_after(dict.fromkeys(range(5), "1111")))
    assert 5 in rows
    assert len(rows) == 4
