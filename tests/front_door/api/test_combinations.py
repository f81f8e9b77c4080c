import pytest

from rollq import InputError
from rollq.api.combinations import combinations_of, parse_sweep, with_combination


@pytest.mark.parametrize(
    "values",
    [
        ["1e-5", "2e-5"],
        ["1"],
        ["[q,v]", "[q, k, v]"],
        ["{rank: 2, target_modules: [a, b]}", "null"],
        ['"Think, then answer."', "'It''s a, b'", r'"a \", b"'],
        ["it's", "that's"],
        ['["]", ","]', "{a: '},'}"],
        ["Q: {question}", "a=b"],
    ],
)
def test_values_are_cut_only_at_their_own_commas(values):
    for comma in (",", ", "):
        assert parse_sweep([f"key={comma.join(values)}"], []) == {"key": values}


@pytest.mark.parametrize(
    ("arguments", "overrides", "message"),
    [
        (["seed"], [], "is not KEY=A,B"),
        (["seed=1", "seed=2"], [], "swept twice"),
        (["seed=1,2"], ["name=a,b"], "name: to sweep it too, put --sweep before it"),
    ],
)
def test_what_would_mean_something_else_is_refused(arguments, overrides, message):
    with pytest.raises(InputError, match=message):
        parse_sweep(arguments, overrides)


def test_an_override_may_have_commas_in_a_list_or_in_quotes():
    assert parse_sweep(["seed=1"], ["mute=[a,b]", "name='a,b'"]) == {"seed": ["1"]}


def test_the_last_key_changes_fastest():
    combinations = combinations_of({"a": ["1", "2"], "b": ["x", "y"]}, [])
    assert list(map(" ".join, combinations)) == ["a=1 b=x", "a=1 b=y", "a=2 b=x", "a=2 b=y"]


def test_a_swept_section_does_not_undo_its_keys():
    merged = with_combination(["lora={}", "model.dtype=float32"], ["lora.rank=2", "model=a"])
    assert merged == ["lora={}", "model=a", "model.dtype=float32", "lora.rank=2"]
