"""Reads what a sweep is to vary, and lists the overrides of each of its jobs."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence

from rollq.schemas.errors import InputError
from rollq.schemas.job_yaml import parse_yaml

MAX_JOBS = 1000
EXAMPLE = "--sweep train.learning_rate=1e-5,2e-5"
# As in YAML, a quote opens a text only at the start of a value. So `it's` has none.
QUOTED = r"""(?:^|(?<=[,\[{:]))\s*(?:"(?:[^"\\]|\\.)*"|'(?:[^']|'')*')"""
QUOTED_OR_MARK = re.compile(rf"{QUOTED}|(?P<mark>[,\[\]{{}}])", re.DOTALL)

# The values of each dotted key, as they would be written in an override.
Swept = Mapping[str, Sequence[str]]


def parse_sweep(arguments: Sequence[str], overrides: Sequence[str]) -> dict[str, list[str]]:
    """Reads each KEY=A,B of `--sweep`, and refuses an override that seems to be meant as one."""
    sweep: dict[str, list[str]] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not (key and equals):
            raise InputError(f"--sweep: '{argument}' is not KEY=A,B. Write it as in {EXAMPLE}.")
        if key in sweep:
            raise InputError(f"{key}: it is swept twice. List all of its values in one --sweep.")
        sweep[key] = _split(text)
    for override in overrides:
        key, _, text = override.partition("=")
        if len(_split(text)) > 1:
            raise InputError(
                f"{key}: to sweep it too, put --sweep before it. If its commas belong to one text, "
                f"put that in quotes: \"{key}='...'\"."
            )
    return sweep


def combinations_of(sweep: Swept, overrides: Sequence[str]) -> list[list[str]]:
    """Lists each job's KEY=VALUE for the swept keys, of which the last changes fastest."""
    if not sweep:
        raise InputError(f"a sweep needs a key and its values, as in {EXAMPLE}.")
    count = math.prod(map(len, sweep.values()))
    if count > MAX_JOBS:
        raise InputError(
            f"{', '.join(sweep)}: together they make {count:,} jobs, and a sweep has at most "
            f"{MAX_JOBS:,}. Sweep fewer keys or values."
        )
    overridden = set(map(_key_of, overrides))
    for key, values in sweep.items():
        if key in overridden:
            raise InputError(f"{key}: it is both swept and overridden. Remove one of the two.")
        _check_values(key, values)
    by_key = [[f"{key}={value}" for value in values] for key, values in sweep.items()]
    return [list(combination) for combination in itertools.product(*by_key)]


def with_combination(overrides: Sequence[str], combination: Sequence[str]) -> list[str]:
    """Adds swept values to overrides. A swept section comes before its keys, not to undo them."""
    merged = list(overrides)
    for swept in combination:
        is_within = [_key_of(other).startswith(f"{_key_of(swept)}.") for other in merged]
        merged.insert(is_within.index(True) if any(is_within) else len(merged), swept)
    return merged


def _check_values(key: str, values: Sequence[str]) -> None:
    if isinstance(values, str) or not values:
        raise InputError(f"{key}: a sweep needs a list of its values, with at least one.")
    seen = []
    for text in values:
        if not text.strip():
            raise InputError(
                f"{key}: one of its values is empty. Put no space after a comma, and write null "
                "for no value."
            )
        value = parse_yaml(text, key)
        if value in seen:
            raise InputError(f"{key}: it has the value {text} twice. Remove one.")
        seen.append(value)


def _split(text: str) -> list[str]:
    """Cuts a text at each comma that is in no list, mapping or quoted text."""
    values = []
    start = 0
    depth = 0
    for found in QUOTED_OR_MARK.finditer(text):
        mark = found["mark"]
        if mark in ("[", "{"):
            depth += 1
        elif mark in ("]", "}"):
            depth = max(0, depth - 1)
        elif mark == "," and not depth:
            values.append(text[start : found.start()].strip())
            start = found.end()
    return [*values, text[start:].strip()]


def _key_of(override: str) -> str:
    return override.partition("=")[0]
