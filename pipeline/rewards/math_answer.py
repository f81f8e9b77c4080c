"""The `math` reward: is the final answer equal to the gold?"""

import functools
import re
from decimal import Decimal
from typing import Any

from math_verify import parse, verify

MARKER = "####"
# A number that is the whole answer: what follows it is a word or the end, not more mathematics.
LEADING_NUMBER = re.compile(
    r"-?\$?(?:\d[\d,]*(?:\.\d+)?|\.\d+)(?:/\d+)?%?(?=[.,;]?(?:\s*$|\s+[^\W\d]))"
)


def score_answer(response: str, gold: object) -> float | None:
    """None if there is no gold. Raises if the verifier fails, as that is no wrong answer."""
    if gold is None:
        return None
    golds = [_parse_gold(_as_text(one)) for one in (gold if isinstance(gold, list) else [gold])]
    answer = _parse_response(response)
    return float(any(verify(one, answer, raise_on_error=True) for one in golds))


def _as_text(gold: object) -> str:
    if isinstance(gold, dict | list):
        raise ValueError(f"the gold {gold!r} is neither a number nor text")
    # In LaTeX 1e-07 would mean e - 7.
    return format(Decimal(repr(gold)), "f") if isinstance(gold, float) else str(gold)


@functools.lru_cache(maxsize=1024)
def _parse_gold(gold: str) -> list[Any]:
    final = gold.rpartition(MARKER)[2].strip()
    parsed = _parse_expression(final) if final else []
    if not parsed:
        raise ValueError(f"the gold {final!r} holds no answer")
    return parsed


def _parse_response(response: str) -> list[Any]:
    _, marker, rest = response.rpartition(MARKER)
    line = rest.strip().partition("\n")[0]
    # The marker is also a Markdown heading, as in "#### Step 1" or "#### 1. Add them".
    if marker and "\\boxed" not in rest and not re.match(r"[^\W\d]{2}|\d+\. \D.*\n", rest.strip()):
        number = LEADING_NUMBER.match(line)
        if parsed := line and _parse_expression(number[0] if number else line):
            return parsed
    return list(parse(response, raise_on_error=True))


def _parse_expression(text: str) -> list[Any]:
    delimited = "\\boxed" in text or text.count("$") >= 2
    latex = text if delimited else "\\boxed{" + re.sub(r"\\?\$", "", text) + "}"
    return list(parse(latex, raise_on_error=True))
