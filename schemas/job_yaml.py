"""Parses the YAML of a job file or an override, and refuses any that is too large."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent

from rollq.schemas.errors import InputError
from rollq.schemas.limits import MAX_JOB_FILE_BYTES, MAX_JOB_FILE_VALUES, MAX_NESTING


class _Size(NamedTuple):
    """The size of a list or mapping, which every alias of it adds to the document again."""

    values: float
    levels: int


@dataclass
class _OpenCollection:
    """A list or mapping whose end the parser has not reached yet."""

    anchor: str | None
    # How many values the document has before it.
    values_before: float
    # The deepest level in it so far, counted from the top of the document.
    deepest: int


def parse_yaml(source: str | bytes, origin: str) -> Any:
    """Returns the value of a YAML document. `origin` is the file or key that errors name."""
    if len(source) > MAX_JOB_FILE_BYTES:
        raise InputError(
            f"{origin} is over {MAX_JOB_FILE_BYTES >> 20} MiB. Name the job file here, and the "
            "data in its data.train."
        )
    try:
        _check_size(source, origin)
        # YAML 1.2: 1e-6 is a number, `no` is text, and a repeated key is an error.
        return YAML(typ="safe", pure=True).load(source)
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise InputError(
            f"{origin}{line}: not valid YAML: {problem}. Check the indentation, put quotes "
            "around text that holds a colon or bracket, and save the file as UTF-8."
        ) from None


def _check_size(source: str | bytes, origin: str) -> None:
    """Refuses a document that has too many values or levels once its aliases are written out.

    It goes by the parser's events, as loading such a document is what takes long.
    """
    sizes: dict[str | None, _Size] = {}
    # The document itself, at level 0, and then each collection that the parser is inside.
    stack = [_OpenCollection(anchor=None, values_before=0, deepest=0)]
    values: float = 0
    for event in YAML(typ="safe", pure=True).parse(source):
        level = len(stack) - 1
        if isinstance(event, CollectionStartEvent):
            sizes.pop(event.anchor, None)
            stack.append(_OpenCollection(event.anchor, values_before=values, deepest=level + 1))
        elif isinstance(event, CollectionEndEvent):
            ended = stack.pop()
            levels = ended.deepest - level + 1
            sizes[ended.anchor] = _Size(values - ended.values_before, levels)
            stack[-1].deepest = max(stack[-1].deepest, ended.deepest)
        elif isinstance(event, AliasEvent):
            size = sizes.get(event.anchor, _Size(values=0, levels=0))
            if any(collection.anchor == event.anchor for collection in stack):
                size = _Size(values=math.inf, levels=0)  # The collection contains itself.
            values += size.values
            stack[-1].deepest = max(stack[-1].deepest, level + size.levels)
        values += 1
        if values > MAX_JOB_FILE_VALUES or stack[-1].deepest > MAX_NESTING:
            raise InputError(
                f"{origin}, line {event.start_mark.line + 1}: a job has at most "
                f"{MAX_JOB_FILE_VALUES:,} values, {MAX_NESTING} levels deep. Make it simpler."
            )
