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
    # Nor a variable, a factor or a second guess.
    r"(?!,? +(?:[b-z]|(?i:or|hundred|thousand|[mb]illion))\b)"
)
# A tuple or interval that ends a sentence, of which math-verify would take the last number.
CLOSING_PAIR = re.compile(
    r"(?<!\S)([(\[]\s*-?(?:\d|\\[a-z])[^\n()\[\]$]*,[^\n()\[\]$]+[)\]])\.?\s*\Z"
)
BOXED = re.compile(r"\\boxed\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
STATED = re.compile(rf"(?:{MARKER}|answer(?: is\b:?|\W?\W?:))\s*(.+)", re.IGNORECASE)
TEXT_COMMAND = re.compile(r"\\(?:text\w*|mathrm|mathbf|mbox)\b|\\(?= )")


def score_answer(response: str, gold: object) -> float | None:
    """None if there is no gold. Raises if the verifier fails, as that is no wrong answer."""
    if gold is None:
        return None
    golds = list(map(_as_text, gold if isinstance(gold, list) else [gold]))
    return float(any(_is_right(response, one) for one in golds))


def show_gold(gold: object) -> str:
    """As the verifier understands it."""
    golds = gold if isinstance(gold, list) else [gold]
    return " or ".join(_in_words(one) or str(_parse_gold(one)[0]) for one in map(_as_text, golds))


def _is_right(response: str, gold: str) -> bool:
    if words := _in_words(gold):
        stated = BOXED.findall(response) or STATED.findall(response) or [response]
        if words in map(_bare, (stated[-1], stated[-1].partition(". ")[0])):
            return True
        # As mathematics a word is a product of letters, and equals its anagrams.
        if len(words) > 2:
            return False
    return bool(verify(_parse_gold(gold), _parse_response(response), raise_on_error=True))


def _in_words(gold: str) -> str | None:
    """The gold's final answer, if that is text and not mathematics."""
    final = gold.rpartition(MARKER)[2]
    words = _bare([final, *BOXED.findall(final)][-1])
    return words if re.fullmatch(r"[^\W\d_]+(?:[ '][^\W\d_]+)*", words) else None


def _bare(text: str) -> str:
    text = re.sub(r"[{}$*]", "", TEXT_COMMAND.sub("", text))
    return " ".join(text.strip().strip('"().!').split()).casefold()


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
    pair = None if "\\boxed" in response else CLOSING_PAIR.search(response[-200:])
    return (pair and _parse_expression(pair[1])) or list(parse(response, raise_on_error=True))


def _parse_expression(text: str) -> list[Any]:
    delimited = "\\boxed" in text or text.count("$") >= 2
    latex = text if delimited else "\\boxed{" + re.sub(r"\\?\$", "", text) + "}"
    return list(parse(latex, raise_on_error=True))
