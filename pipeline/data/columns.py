"""Finds a value in a row: by a dotted path, in whatever case and spacing the header has."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from rollq.schemas.errors import suggest

Row = dict[str, Any]


class UsualNames(NamedTuple):
    """The names by which a column is found when the job names none."""

    # The first of these that a row has is taken. Of the others it must have only one.
    preferred: tuple[str, ...]
    others: tuple[str, ...]
    # The first of these is taken if a row has none of the above.
    last_resorts: tuple[str, ...] = ()

    @property
    def all(self) -> tuple[str, ...]:
        return (*self.preferred, *self.others, *self.last_resorts)

    def without(self, names: set[str]) -> "UsualNames":
        return UsualNames(*(tuple(name for name in tier if name not in names) for tier in self))


# The columns for whole chats, in which a last assistant turn is the answer.
CHAT_COLUMNS = ("messages", "conversations", "conversation")
PROMPT = UsualNames(
    ("prompt", "messages"),
    ("input", "question", "problem", "query", "instruction"),
    ("conversations", "conversation", "context_messages"),
)
REFERENCE_ANSWER = UsualNames(
    ("answer", "reward_model.ground_truth"), ("ground_truth", "solution", "label")
)
RESPONSE = UsualNames(("completion", "response", "output"), ("answer", "solution", "target"))
# In a mix, where the values go of a column that a source names itself.
OWN_PROMPT = "source_prompt"
OWN_ANSWER = "source_answer"
OWN_RESPONSE = "source_response"


class NoColumn(LookupError):
    """A row lacks a column. The message is the rest of a sentence that opens with its place."""


class Ambiguous(NoColumn):
    """Two columns of a row fit one name."""


@functools.lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """Spells a column's name as names are compared: `Ground Truth` as `ground_truth`."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def value_at(row: Row, path: str) -> Any:
    """Returns the value that a column's name or a dotted path leads to, or raises NoColumn."""
    if path in row:
        return row[path]
    node: Any = row
    try:
        # The usual case, and a million rows make it worth being quick.
        for part in path.split("."):
            node = node[part]
        return node
    except (KeyError, TypeError):
        pass
    return _search(row, path)


def _search(row: Row, path: str) -> Any:
    """Follows a path whose parts may be indices of lists, or keys in another spelling."""
    is_one_key = _find_key(row, path) is not None
    parts = [path] if is_one_key else path.split(".")
    node: Any = row
    for depth, part in enumerate(parts):
        key = _find_index(node, part) if isinstance(node, list) else _find_key(node, part)
        if key is None:
            keys = node if isinstance(node, dict) else []
            names = [".".join([*parts[:depth], other]) for other in keys]
            fix = suggest(path, names) if names else "Fill the row in, or remove it."
            raise NoColumn(f"has no column '{path}'. {fix}")
        node = node[key]
    return node


def _find_index(values: list[Any], part: str) -> int | None:
    if not re.fullmatch(r"-?\d{1,9}", part):
        return None
    index = int(part)
    return index if -len(values) <= index < len(values) else None


def _find_key(node: object, name: str) -> str | None:
    """Finds the key of an object that is `name`, in that spelling or another."""
    if not isinstance(node, dict):
        return None
    if name in node:
        return name
    keys: list[str] = [key for key in node if plain_name(key) == plain_name(name)]
    if len(keys) > 1:
        raise Ambiguous(f"has both '{keys[0]}' and '{keys[1]}'. Name one exactly as it is there.")
    return keys[0] if keys else None


def value_or_none(row: Row, path: str) -> Any:
    try:
        return value_at(row, path)
    except NoColumn:
        return None


def find_column(row: Row, usual: UsualNames) -> str:
    """Returns the usual name that this row has, or raises NoColumn."""
    preferred = [name for name in usual.preferred if _has(row, name)]
    if preferred:
        return preferred[0]
    found = [name for name in usual.others if _has(row, name)]
    if found == ["input", "instruction"]:
        return "instruction"  # Alpaca's layout, in which `input` is the rest of the question.
    if len(found) > 1:
        raise Ambiguous(f"has both '{found[0]}' and '{found[1]}'. Set this key to the one to use.")
    found += [name for name in usual.last_resorts if _has(row, name)]
    if not found:
        usual_name = usual.all[0]
        fix = suggest(usual_name, row) if row else "The row is empty: remove it."
        raise NoColumn(
            f"has no column '{usual_name}', nor one of the other usual names. Set this key. {fix}"
        )
    return found[0]


def text_of(value: object) -> str:
    """Returns a string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def matches(row: Row, when: Mapping[str, Any]) -> bool:
    """Tells whether a row has one of the wanted values in each column of a reward's `when`.

    Values are compared as text, so that a 1 in the job file is the "1" of a CSV file.
    """
    for column, wanted in when.items():
        choices = wanted if isinstance(wanted, list) else [wanted]
        if text_of(value_or_none(row, column)) not in map(text_of, choices):
            return False
    return True


def _has(row: Row, path: str) -> bool:
    try:
        value_at(row, path)
    except Ambiguous:
        raise
    except NoColumn:
        return False
    return True
