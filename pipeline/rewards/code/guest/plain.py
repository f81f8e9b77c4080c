"""Writes values as JSON and reads them back, so that only data passes between two programs.

A list, a string, a number, a bool and None stand for themselves. Any other value is
`{KIND: content}`. An instance of a subclass comes back as its base, without its methods.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Iterator, Mapping, MappingView
from typing import Any

COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset, "deque": collections.deque}
# By their modules, the numbers that are written as text. Few programs import them.
EXACT_NUMBERS = {"decimal": "Decimal", "fractions": "Fraction"}


class NotPlain(Exception):
    """A value that is no plain data. The message is the name of its type."""


def encode(value: Any) -> Any:
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, Mapping):
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    for kind, collection in COLLECTIONS.items():
        if isinstance(value, collection):
            return {kind: encode(list(value))}
    if isinstance(value, (range, MappingView)):
        return encode(list(value))  # type: ignore[arg-type]
    if isinstance(value, Iterator):
        return {"iterator": encode(list(value))}
    if isinstance(value, (bytes, bytearray)):
        return {"bytes": value.hex()}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    for module, name in EXACT_NUMBERS.items():
        if module in sys.modules and isinstance(value, getattr(sys.modules[module], name)):
            return {module: str(value)}
    if type(value).__module__ == "numpy":
        return encode(value.tolist())
    raise NotPlain(type(value).__name__)


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    [(kind, content)] = data.items()
    if kind == "dict":
        return {decode(key): decode(item) for key, item in content}
    if kind == "iterator":
        return iter(decode(content))
    if kind == "bytes":
        return bytes.fromhex(content)
    if kind == "complex":
        return complex(*content)
    if kind in EXACT_NUMBERS:
        return getattr(__import__(kind), EXACT_NUMBERS[kind])(content)
    return COLLECTIONS[kind](decode(content))
