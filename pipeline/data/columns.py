"""Finds a value in a row: by a dotted path, in whatever case and spacing the header has."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rollq.schemas.errors import suggest

Row = dict[str, Any]


class Usual(NamedTuple):
    """The names by which a column is found when the job names none."""

    # The first of these that a row has is taken. Of the others it must have only one.
    preferred: tuple[str, ...]
    others: tuple[str, ...]


PROMPT = Usual(("prompt", "messages"), ("input", "question", "problem", "query", "instruction"))
GOLD = Usual(("answer", "reward_model.ground_truth"), ("ground_truth", "solution", "label"))


class NoColumn(LookupError):
    """The message goes on from the row's place."""


@functools.lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def value_at(row: Row, path: str) -> Any:
    if path in row:
        return row[path]
    node: Any = row
    try:
        # The usual case, and a million rows make it worth being quick.
        for part in path.split("."):
            node = node[part]
        return node
    except (KeyError, TypeError):
        node = row
    parts = [path] if _key(row, path) is not None else path.split(".")
    for depth, part in enumerate(parts):
        if isinstance(node, list) and re.fullmatch(r"-?\d{1,9}", part):
            if -len(node) <= int(part) < len(node):
                node = node[int(part)]
                continue
        elif isinstance(node, dict) and (key := _key(node, part)) is not None:
            node = node[key]
            continue
        keys = node if isinstance(node, dict) else []
        names = [".".join([*parts[:depth], key]) for key in keys]
        fix = suggest(path, names) if names else "Fill the row in, or remove it."
        raise NoColumn(f"has no column '{path}'. {fix}")
    return node


def value_or_none(row: Row, path: str) -> Any:
    try:
        return value_at(row, path)
    except NoColumn:
        return None


def find_column(row: Row, usual: Usual) -> str:
    def those_there(names: Sequence[str]) -> list[str]:
        return [name for name in names if _has(row, name)]

    found = those_there(usual.preferred)[:1] or those_there(usual.others)
    if len(found) > 1:
        raise NoColumn(f"has both '{found[0]}' and '{found[1]}'. Set this key to the one to use.")
    if not found:
        raise NoColumn(
            f"has no column '{usual.preferred[0]}', nor one of the other usual names. Set this "
            f"key. {suggest(usual.preferred[0], row) if row else 'The row is empty: remove it.'}"
        )
    return found[0]


def text_of(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def matches(row: Row, when: Mapping[str, Any]) -> bool:
    """As text, so that a 1 in the job file is the "1" of a CSV file."""
    return not when or all(
        text_of(value_or_none(row, column))
        in map(text_of, wanted if isinstance(wanted, list) else [wanted])
        for column, wanted in when.items()
    )


def _has(row: Row, path: str) -> bool:
    try:
        value_at(row, path)
    except _Ambiguous:
        raise
    except NoColumn:
        return False
    return True


class _Ambiguous(NoColumn):
    pass


def _key(node: Row, name: str) -> str | None:
    if name in node:
        return name
    keys = [key for key in node if plain_name(key) == plain_name(name)]
    if len(keys) > 1:
        raise _Ambiguous(f"has both '{keys[0]}' and '{keys[1]}'. Name one exactly as it is there.")
    return keys[0] if keys else None
