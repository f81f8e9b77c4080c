import pytest

from rollq.pipeline.metrics.symptoms import watch

HEALTHY = {"reward/zero_std_fraction": 0.5, "reward/std": 0.3, "logprob/entropy": 1.0}
HEALTHY |= {
    "generate/truncated_fraction": 0.1,
    "logprob/kl": 0.01,
    "logprob/sampler_gap_mean": 0.01,
}


def first_seen(metric, values, in_groups=True):
    history, seen = {}, {}
    for step, value in enumerate(values, start=1):
        found = watch(history, step, HEALTHY | {metric: value}, len(values), in_groups)
        seen = dict.fromkeys(found, step) | seen
    assert max(map(len, history.values())) <= 16
    return seen


@pytest.mark.parametrize(
    ("metric", "values", "seen"),
    [
        ("reward/zero_std_fraction", [1, 1, 0.9, 1, 1, 1], {"equal_rewards": 6}),
        ("reward/zero_std_fraction", [1], {"equal_rewards": 1}),
        ("generate/truncated_fraction", [0.9, 0.2, 0.2, 0.7, 0.7], {"truncated": 5}),
        ("logprob/entropy", [2, 2, 2, *[0.5] * 30, 0.1, 0.1], {"entropy_collapse": 34}),
        ("logprob/entropy", [0.05] * 20, {}),
        ("logprob/kl", [step / 100 for step in range(90)], {}),
        ("logprob/kl", [0.03] * 20 + [0.5], {"kl_growth": 21}),
        ("logprob/kl", [0, 1, 3], {"kl_growth": 3}),
        ("logprob/sampler_gap_mean", [0.01] * 5 + [0.05, 0.05], {"sampler_gap": 7}),
        ("logprob/sampler_gap_mean", [0.5, 0, 0, 0], {"sampler_gap": 1}),
        ("logprob/sampler_gap_mean", [0.04] * 20, {}),
    ],
)
def test_a_symptom_shows_when_it_has_lasted_and_not_before(metric, values, seen):
    assert first_seen(metric, values) == seen


def test_groups_of_one_have_equal_rewards_only_if_the_whole_step_has():
    assert first_seen("reward/zero_std_fraction", [1] * 4, in_groups=False) == {}
    assert first_seen("reward/std", [0] * 4, in_groups=False) == {"equal_rewards": 3}
