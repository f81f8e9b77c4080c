"""The rewards that are simple rules."""

import pytest

from rollq.pipeline.rewards import rules
from rollq.schemas.sections.rewards import ExactReward, LengthReward, RegexReward


@pytest.mark.parametrize(
    ("response", "reference_answer", "options", "score"),
    [
        (" New\n York ", "New York", {}, 1),
        ("7", "007", {}, 0),
        ("4", 4, {}, 1),
        ("b", ["a", "b"], {}, 1),
        ("a", None, {}, None),
        ("paris", "Paris", {}, 0),
        ("paris", "Paris", {"ignore_case": True}, 1),
        ("<a>1</a> no, <a>\n2</a>", "2", {"extract": "<a>(.*?)</a>"}, 1),
        ("<a>1</a> no, <a>2</a>", "1", {"extract": "<a>(.*?)</a>"}, 0),
        ("2", "2", {"extract": "<a>(.*?)</a>"}, 0),
    ],
)
def test_exact(response, reference_answer, options, score):
    assert rules.exact(ExactReward(type="exact", **options), response, reference_answer) == score


def test_regex():
    def scores(**options):
        reward = RegexReward(type="regex", pattern="a.b", **options)
        return [rules.regex(reward, response) for response in ("a\nb\n", "xa-b", "ab")]

    assert (scores(), scores(whole=True)) == ([1, 1, 0], [1, 0, 0])


@pytest.mark.parametrize(
    ("tags", "response", "score"),
    [
        ("think", "\n<think>a</think> 4", 1),
        ("think", "<think>a</think>", 0),
        ("think", "<think> </think>4", 0),
        ("think", "a</think>4", 0),
        ("think", "so <think>a</think>4", 0),
        ("think", "<think>a</think>4</think>5", 0),
        ("think answer", "<think>a</think>\n<answer>4</answer>\n", 1),
        ("think answer", "<think>a</think>so<answer>4</answer>", 0),
        ("think answer", "<think>a</think><answer>4</answer> or 5", 0),
        ("think answer", "<answer>4</answer><think>a</think>", 0),
    ],
)
def test_format(tags, response, score):
    assert rules.has_format(tags.split(), "A prompt", response) == score


def test_the_penalties_run_from_0_to_minus_1():
    reward = LengthReward(type="length", free_tokens=4)
    assert [rules.length_penalty(reward, 8, n) for n in (1, 4, 5, 8, 9)] == [0, 0, -0.25, -1, -1]
    texts = [1], [1, 2, 3], [1, 2, 1, 2, 1], [7] * 11
    assert [rules.repetition_penalty(2, ids) for ids in texts] == [0, 0, -0.5, -0.9]
