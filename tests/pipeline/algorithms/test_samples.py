"""Samples are views of a step's columns, and behave as float64 arrays of their own."""

import dataclasses

import numpy as np
import pyarrow as pa
import pytest

from rollq.pipeline.algorithms.advantages import add_discounted_future, variance_in_place
from rollq.pipeline.algorithms.samples import in_order, samples_of, widened
from rollq.pipeline.models.tokens import LaterSegment, Tokens
from rollq.schemas.rollouts import TOKEN_IDS, TOKEN_VALUES


def step(groups):
    """Returns a step of one rollout a group, whose ids and log-probs tell the group."""
    values = pa.array([[-group / 4] * 3 for group in groups], TOKEN_VALUES)
    ids = pa.array([[group] * 3 for group in groups], TOKEN_IDS)
    return pa.table(
        {"group": groups, "rollout": [0] * len(groups), "reward": [1.0] * len(groups)}
        | {"finish_reason": ["stop"] * len(groups), "prompt_ids": ids, "response_ids": ids}
        | dict.fromkeys(("logprobs", "sampler_logprobs", "entropy"), values)
    )


def test_a_field_that_is_changed_in_place_changes_for_that_sample_alone():
    rollouts = step([1, 2])
    first, second = samples_of(rollouts)
    first.logprobs[0] = 0.1
    first.entropy *= 2
    assert first.logprobs.tolist() == widened(first, "logprobs").tolist() == [0.1, -0.25, -0.25]
    assert dataclasses.replace(first).entropy.tolist() == [-0.5] * 3
    assert (first.ref_logprobs.tolist(), second.logprobs.tolist()) == ([-0.25] * 3, [-0.5] * 3)
    assert rollouts.equals(step([1, 2]))


def test_samples_copy_no_column_until_it_is_read():
    rollouts = step([1])
    (sample,) = samples_of(rollouts)
    column = rollouts["logprobs"].chunk(0).values.to_numpy()
    assert sample.log_ratios.dtype == widened(sample, "logprobs").dtype == np.float64
    assert np.shares_memory(vars(sample)["logprobs"], column)
    assert sample.logprobs.dtype == np.float64


def test_the_log_ratios_stay_through_any_rebases_and_later_changes():
    (sample,) = samples_of(step([1]).append_column("ref_logprobs", step([3])["logprobs"]))
    for dtype, logprob in [(np.float32, -2.0), (np.float32, -3.0), (np.float64, -4.0)]:
        sample.rebase(np.full(3, logprob, dtype))
        assert sample.log_ratios.tolist() == [0.5] * 3
        sample.logprobs[0] = 0.0
        assert widened(sample, "ref_logprobs").tolist() == [logprob - 0.5] * 3
        sample.logprobs[0] = logprob


def test_a_step_of_more_tokens_than_an_offset_can_count_is_put_in_order():
    ids = pa.ListArray.from_arrays([0, 2**22], np.zeros(2**22, dtype=np.int32))
    groups = np.random.default_rng(0).permutation(576)
    rollouts = pa.table(
        {"group": groups, "rollout": groups, "prompt_ids": pa.chunked_array([ids] * 576)}
    )
    ordered = in_order(rollouts)
    assert ordered["group"].to_pylist() == list(range(576))
    assert ordered.get_total_buffer_size() == rollouts.get_total_buffer_size()


@pytest.mark.parametrize("lengths", [[1], [5, 1, 9, 9, 2], [3, 200]])
def test_gae_and_the_variance_have_every_bit_of_the_plain_computation(lengths):
    errors = np.random.default_rng(0).normal(size=sum(lengths))
    expected = errors.copy()
    for row in np.split(expected, np.cumsum(lengths)[:-1]):
        for position in reversed(range(len(row) - 1)):
            row[position] += 0.95 * row[position + 1]
    add_discounted_future(errors, lengths, 0.95)
    assert errors.tolist() == expected.tolist()
    assert variance_in_place(errors) == expected.var()


def test_replacing_an_episodes_prompt_keeps_its_later_segments():
    episode = Tokens([1], [2, 3], [LaterSegment(1, np.array([4]))])
    assert dataclasses.replace(episode, prompt=[5]).segments == [Tokens([5], [2]), Tokens([4], [3])]


def test_tokens_can_be_replaced_as_a_dataclass():
    tokens = dataclasses.replace(Tokens([1, 2], [3]), prompt=[4])
    assert tokens.input_ids.dtype == np.int32
    assert dataclasses.asdict(tokens) == {"prompt": [4], "response": [3]}
