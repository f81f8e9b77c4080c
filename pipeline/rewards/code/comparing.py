"""Compares what a program printed, or a function returned, with what a test expects."""

import math
import re
from typing import Any

TOLERANCE = 1e-6
DECIMAL = re.compile(r"-?\d+\.\d+")
NUMBER = re.compile(r"-?\d+(\.\d*)?(e[+-]?\d+)?")


def is_same_output(printed: str, expected: str) -> bool:
    """Tells whether all lines agree, but for space at their ends and the rounding of decimals."""
    ours, theirs = _lines(printed), _lines(expected)
    return len(ours) == len(theirs) and all(map(_is_same_line, ours, theirs))


def is_same_value(returned: Any, expected: Any) -> bool:
    """Tells whether a value, as `plain.encode` gave it, equals a value from JSON.

    JSON has only lists and keys of text, so a tuple equals a list, and the key 1 equals "1".
    """
    try:
        return _is_same_value(returned, expected)
    except (TypeError, KeyError, ValueError, OverflowError, RecursionError):
        return False  # It has another shape, or the code made up its encoding.


def _is_same_value(returned: Any, expected: Any) -> bool:
    if isinstance(expected, list):
        if isinstance(returned, dict):
            returned = returned.get("tuple")
        is_as_long = isinstance(returned, list) and len(returned) == len(expected)
        return is_as_long and all(map(_is_same_value, returned, expected))
    if isinstance(expected, dict):
        items = {str(key): value for key, value in returned["dict"]}
        wanted = {str(key): value for key, value in expected.items()}
        has_same_keys = items.keys() == wanted.keys()
        return has_same_keys and all(_is_same_value(items[key], wanted[key]) for key in wanted)
    if isinstance(expected, float) and isinstance(returned, int | float):
        return _is_close(returned, expected)
    return bool(returned == expected)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().lstrip("\r\n").split("\n")]


def _is_same_line(printed: str, expected: str) -> bool:
    if printed == expected:
        return True
    ours, theirs = printed.split(" "), expected.split(" ")
    return len(ours) == len(theirs) and all(map(_is_same_word, ours, theirs))


def _is_same_word(printed: str, expected: str) -> bool:
    if DECIMAL.fullmatch(expected) and NUMBER.fullmatch(printed):
        return _is_close(float(printed), float(expected))
    return printed == expected


def _is_close(number: float, expected: float) -> bool:
    return math.isclose(number, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
