"""The `math` reward, on the forms that answers take."""

import pytest

from rollq.pipeline.rewards.math_answer import score_answer

PROSE = "That took 3 steps and 17 apples, as anybody can check. " * 8


@pytest.mark.parametrize(
    ("response", "reference_answer", "score"),
    [
        ("So the answer is 42.", "42", 1),
        ("So the answer is 41.", "42", 0),
        ("", "42", 0),
        ("I do not know", "42", 0),
        ("It is 18", "She sells 16 - 7 = <<16-7=9>>9, at $2 each, so $9 * 2$.\n#### 18", 1),
        ("It is 9", "She sells 16 - 7 = <<16-7=9>>9, at $2 each, so $9 * 2$.\n#### 18", 0),
        (f"#### 42\n{PROSE}", "42", 1),
        (f"#### 42 {PROSE}", "42", 1),
        (f"#### 42. {PROSE}", "42", 1),
        (f"#### 42\n{PROSE}", "17", 0),
        ("#### 1250", "#### 1,250", 1),
        ("#### $1,250.00", 1250, 1),
        ("#### -3", "#### -3", 1),
        ("#### 3", "#### -3", 0),
        ("#### Step 1\nAdd them to get 7", "7", 1),
        ("#### 1. Add them\nThat gives 7", "7", 1),
        ("#### 2\nNo, wait: \\boxed{7}", "7", 1),
        ("#### \\frac{1}{2}", "1/2", 1),
        ("\\boxed{0.5}", "\\frac{1}{2}", 1),
        ("\\boxed{0.00001}", 1e-5, 1),
        ("The side is $2\\sqrt{3}$.", "\\sqrt{12}", 1),
        ("#### 2\\sqrt{3}", "\\sqrt{12}", 1),
        ("#### 2\\sqrt{3}", "2", 0),
        ("#### 2 \\sqrt{3}", "2\\sqrt{3}", 1),
        ("#### 2 + x", "x + 2", 1),
        ("#### 2 x", "2", 0),
        ("#### 3 or 4", "3", 0),
        ("#### 3 or 4", "4", 0),
        ("#### 2 million", "2", 0),
        ("#### 2 oranges", "2", 1),
        ("The answer is Evelyn. She is fastest.", "Evelyn", 1),
        ("So the answer is $\\frac{3}{4}$.", "\\dfrac34", 1),
        ("So the answer is \\frac{3}{4}", "\\frac{3}{4}", 1),
        ("\\boxed{(3, \\frac{\\pi}{2})}", "\\left( 3, \\frac{\\pi}{2} \\right)", 1),
        ("#### (1, 2)", "(1,2)", 1),
        ("#### (2, 1)", "(1,2)", 0),
        ("The point is (1, 2).", "(1,2)", 1),
        ("The point is (3, 2).", "2", 0),
        ("\\boxed{[0, \\infty)}", "[0,\\infty)", 1),
        ("\\boxed{(0, 1]}", "[0,1)", 0),
        ("The answer is $x \\in [-2, 7]$.", "[-2,7]", 1),
        ("It holds on [0, 1).", "[0,1)", 1),
        ("\\boxed{\\text{Evelyn}}", "\\text{Evelyn}", 1),
        ("\\boxed{Evelyn}", "\\text{Evelyn}", 1),
        ("\\boxed{\\text{Carla}}", "\\text{Evelyn}", 0),
        ("#### Evelyn", "\\text{Evelyn}", 1),
        ("Carla is slower, so the answer is Evelyn.", "\\text{Evelyn}", 1),
        ("Evelyn is slower, so the answer is Carla.", "\\text{Evelyn}", 0),
        ("\\boxed{silent}", "listen", 0),
        ("\\boxed{\\text{(B)}}", "B", 1),
        ("\\boxed{6}", "Since $2 \\cdot 3 = 6$, it is $\\boxed{6}$, for $n = 2$.", 1),
        ("It is 4", ["3", "4"], 1),
        ("It is 4", None, None),
    ],
)
def test_the_final_answer_is_compared_with_the_reference_answer(response, reference_answer, score):
    assert score_answer(response, reference_answer) == score


@pytest.mark.parametrize("reference_answer", ["", "working\n#### ", {"a": 1}])
def test_an_unusable_reference_answer_is_an_error_and_not_a_wrong_answer(reference_answer):
    with pytest.raises(ValueError, match="the gold"):
        score_answer("4", reference_answer)
