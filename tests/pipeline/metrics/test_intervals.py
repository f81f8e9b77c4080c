"""An evaluation's confidence intervals, against textbook ones and by how often they hold."""

import numpy as np
import pytest
from scipy import stats

from rollq.pipeline.metrics.intervals import interval


def of_groups(groups, *, is_share):
    return interval([sum(group) for group in groups], list(map(len, groups)), is_share=is_share)


def test_one_response_to_each_prompt_gives_students_interval():
    values = np.random.default_rng(0).normal(3, 2, size=12)
    expected = stats.ttest_1samp(values, 0).confidence_interval(0.95)
    assert of_groups([[value] for value in values], is_share=False) == pytest.approx(expected)


def test_equal_responses_to_a_prompt_count_as_one():
    values = [0, 1, 1, 0, 1, 1, 1, 0, 1]
    for is_share in (True, False):
        once = of_groups([[value] for value in values], is_share=is_share)
        assert of_groups([[value] * 8 for value in values], is_share=is_share) == pytest.approx(
            once
        )


@pytest.mark.parametrize("passed", [0, 3, 500, 1000])
def test_a_share_of_many_prompts_has_clopper_and_pearsons_interval(passed):
    expected = stats.binomtest(passed, 1000).proportion_ci(0.95, method="exact")
    groups = [[1]] * passed + [[0]] * (1000 - passed)
    assert of_groups(groups, is_share=True) == pytest.approx(expected, rel=0.01, abs=1e-9)


def test_no_pass_in_30_does_not_mean_that_none_can_be():
    low, high = of_groups([[0] * 4] * 30, is_share=True)
    assert low == 0
    assert high == pytest.approx(1 - 0.025 ** (1 / 30))


def test_one_prompt_gives_no_interval():
    assert of_groups([[0, 1, 1]], is_share=True) == (None, None)


@pytest.mark.parametrize(("alpha", "beta"), [(0.3, 0.3), (0.1, 2.0), (5, 5)])
def test_it_holds_the_true_pass_rate_about_95_times_in_100(alpha, beta):
    """Prompts differ in difficulty, and some of their responses have no score."""
    random = np.random.default_rng(1)
    true_rate = alpha / (alpha + beta)
    held = 0
    trials = 1000
    for _ in range(trials):
        counts = random.integers(4, 9, size=40)
        passes = random.binomial(counts, random.beta(alpha, beta, size=40))
        low, high = interval(passes.tolist(), counts.tolist(), is_share=True)
        held += low <= true_rate <= high
    assert 0.93 <= held / trials <= 0.98
