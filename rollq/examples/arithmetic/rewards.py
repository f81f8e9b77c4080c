"""The example's reward: a plain function, which gets each data column as a keyword argument."""

import re


def correct(completions: list[str], answer: list[str], **unused: object) -> list[float]:
    """Scores 1 if the last number in a response is the reference answer, else 0."""
    scores = []
    for completion, reference_answer in zip(completions, answer, strict=True):
        numbers = re.findall(r"\d+", completion)
        is_correct = len(numbers) > 0 and numbers[-1] == reference_answer
        scores.append(1.0 if is_correct else 0.0)
    return scores
