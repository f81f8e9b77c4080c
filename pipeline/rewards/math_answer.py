"""Compares a response's final answer with the reference answer, for the `math` reward."""

import functools
import re
from decimal import Decimal
from typing import Any

from math_verify import parse, verify

# GSM8K puts this before a solution's final answer.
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
# The marker is also a Markdown heading, as in "#### Step 1" or "#### 1. Add them".
HEADING = re.compile(r"[^\W\d]{2}|\d+\. \D.*\n")
ONLY_WORDS = re.compile(r"[^\W\d_]+(?:[ '][^\W\d_]+)*")


def score_answer(response: str, reference_answer: object) -> float | None:
    """Returns 1 if the response gives the reference answer, or one of a list of them, else 0.

    Returns None if there is none. Raises if the verifier fails, as that is no wrong answer.
    """
    if reference_answer is None:
        return None
    accepted = list(map(_as_text, _as_list(reference_answer)))
    return float(any(_is_right(response, answer) for answer in accepted))


def show_reference_answer(reference_answer: object) -> str:
    """Returns a reference answer as the verifier understands it."""
    shown = []
    for answer in map(_as_text, _as_list(reference_answer)):
        shown.append(_in_words(answer) or str(_parse_reference_answer(answer)[0]))
    return " or ".join(shown)


def _is_right(response: str, reference_answer: str) -> bool:
    words = _in_words(reference_answer)
    if words:
        statements = BOXED.findall(response) or STATED.findall(response) or [response]
        last_statement = statements[-1]
        first_sentence = last_statement.partition(". ")[0]
        if words in (_bare(last_statement), _bare(first_sentence)):
            return True
        # As mathematics a word is a product of letters, and equals its anagrams.
        if len(words) > 2:
            return False
    expected = _parse_reference_answer(reference_answer)
    return bool(verify(expected, _parse_response(response), raise_on_error=True))


def _in_words(reference_answer: str) -> str | None:
    """Returns the final answer of a reference answer, if that is text and not mathematics."""
    final = reference_answer.rpartition(MARKER)[2]
    boxed = BOXED.findall(final)
    words = _bare(boxed[-1] if boxed else final)
    return words if ONLY_WORDS.fullmatch(words) else None


def _bare(text: str) -> str:
    """Strips text of LaTeX, Markdown, outer punctuation, extra spaces and case."""
    text = re.sub(r"[{}$*]", "", TEXT_COMMAND.sub("", text))
    return " ".join(text.strip().strip('"().!').split()).casefold()


def _as_list(reference_answer: object) -> list[object]:
    return reference_answer if isinstance(reference_answer, list) else [reference_answer]


def _as_text(reference_answer: object) -> str:
    if isinstance(reference_answer, dict | list):
        raise ValueError(f"the gold {reference_answer!r} is neither a number nor text")
    if isinstance(reference_answer, float):
        # In LaTeX 1e-07 would mean e - 7.
        return format(Decimal(repr(reference_answer)), "f")
    return str(reference_answer)


@functools.lru_cache(maxsize=1024)
def _parse_reference_answer(reference_answer: str) -> list[Any]:
    final = reference_answer.rpartition(MARKER)[2].strip()
    parsed = _parse_expression(final) if final else []
    if not parsed:
        raise ValueError(f"the gold {final!r} holds no answer")
    return parsed


def _parse_response(response: str) -> list[Any]:
    """Parses a response's final answer, in the first of three ways that finds one."""
    return (
        _parse_after_marker(response)
        or _parse_closing_pair(response)
        or list(parse(response, raise_on_error=True))
    )


def _parse_after_marker(response: str) -> list[Any]:
    """Parses the line that follows the last marker, unless a boxed answer comes later."""
    _, marker, rest = response.rpartition(MARKER)
    rest = rest.strip()
    if not marker or not rest or "\\boxed" in rest or HEADING.match(rest):
        return []
    line = rest.partition("\n")[0]
    number = LEADING_NUMBER.match(line)
    return _parse_expression(number[0] if number else line)


def _parse_closing_pair(response: str) -> list[Any]:
    """Parses a tuple or interval that ends a response without a boxed answer."""
    if "\\boxed" in response:
        return []
    pair = CLOSING_PAIR.search(response[-200:])
    return _parse_expression(pair[1]) if pair else []


def _parse_expression(text: str) -> list[Any]:
    """Parses text that is all mathematics, which math-verify needs to be marked as such."""
    is_marked = "\\boxed" in text or text.count("$") >= 2
    if not is_marked:
        without_dollars = re.sub(r"\\?\$", "", text)
        text = "\\boxed{" + without_dollars + "}"
    return list(parse(text, raise_on_error=True))
