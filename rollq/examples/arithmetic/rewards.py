"""A reward is a plain function. Each column of the data arrives as a keyword argument."""

import re


def correct(completions: list[str], answer: list[str], **unused: object) -> list[float]:
    """1 if the last number in the response is the answer, else 0."""
    return [
        float(re.findall(r"\d+", completion)[-1:] == [gold])
        for completion, gold in zip(completions, answer, strict=True)
    ]
