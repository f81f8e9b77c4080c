"""Turns pydantic's findings into messages that name the key and the likely fix."""

import itertools
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rollq.schemas.errors import suggest
from rollq.schemas.job import Job
from rollq.schemas.sections.algorithms.own import OWN_TYPE
from rollq.schemas.sections.section import Section

# The names that pydantic gives the forms of `data.train` that are no sections.
PLAIN_FORMS = ("str", "list")

# What a key expects, in the user's words, for each of pydantic's errors about a wrong type.
EXPECTED_TYPES = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text (put it in quotes)",
    "list_type": "a list, each entry on a line that starts with '- '",
    "model_type": "keys with values",
    "model_attributes_type": "keys with values",
    "dict_type": "keys with values",
}


class _Place(NamedTuple):
    """The place in a job file that an error is about."""

    # The dotted key, such as `rewards.0.weight`.
    key: str
    # The section that the last part of the key is in.
    parent: type[Section]
    # The sections that the key's value may be, or be a list of.
    children: list[type[Section]]


def explain(error: ValidationError) -> str:
    """Returns a line for each mistake in a job, with its key and the likely fix."""
    # Unknown keys come first: a misspelt key also shows as a missing one, and is the better clue.
    details = sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    # A value for a key that takes several types fails once as each of them.
    mistakes = itertools.groupby(details, key=_key_and_value)
    return "\n".join(_explain_mistake(list(failures)) for _, failures in mistakes)


def sections_in(annotation: Any) -> Iterator[type[Section]]:
    """Yields the sections in a field's type, looking through lists, unions and `Annotated`."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def type_names(section: type[Section]) -> tuple[str, ...]:
    """Returns the values of `type` that select a section, and none if it has no such key."""
    field = section.model_fields.get("type")
    if field is None:
        return ()
    return get_args(field.annotation) or (OWN_TYPE,)


def _key_and_value(detail: ErrorDetails) -> tuple[str, Any]:
    return _find_place(detail["loc"]).key, detail["input"]


def _explain_mistake(failures: list[ErrorDetails]) -> str:
    """Explains one value of one key, which has failed as each type that the key takes."""
    # A check of our own says more than that the value is of no other type either.
    detail = next((one for one in failures if one["type"] == "value_error"), failures[0])
    key, parent, children = _find_place(detail["loc"])
    kind = detail["type"]
    _, _, name = key.rpartition(".")
    types = [type_name for section in children for type_name in type_names(section)]
    if kind == "extra_forbidden":
        return f"{key}: unknown key. {_fix_for_unknown(name, parent)}"
    if kind == "missing":
        description = parent.fields_by_key()[name].description or ""
        return f"{key}: missing. Add it. {description}".strip()
    if kind == "union_tag_not_found":
        return f"{key}.type: missing. Choose from: {', '.join(types)}."
    if kind == "union_tag_invalid":
        tag = str(detail["ctx"]["tag"])
        return f"{key}.type: '{tag}' is unknown. {suggest(tag, types)}"
    if kind == "value_error":
        # A check of the whole job has no key here, and names one in its own message.
        prefix = f"{key}: " if key else ""
        return f"{prefix}{detail['ctx']['error']}.".replace("?.", "?")
    first, *others = dict.fromkeys(map(_requirement, failures))
    alternatives = [other.removeprefix("expected ").removeprefix("must be ") for other in others]
    requirement = ", or ".join([first, *alternatives])
    return f"{key}: {requirement}, but got {reprlib.repr(detail['input'])}."


def _requirement(detail: ErrorDetails) -> str:
    if detail["type"] in EXPECTED_TYPES:
        return f"expected {EXPECTED_TYPES[detail['type']]}"
    return detail["msg"].replace("Input should", "must")


def _find_place(location: tuple[int | str, ...]) -> _Place:
    """Follows the location of a pydantic error through the sections of a job.

    After a union, a location names the member that pydantic chose. That is no part of the key.
    """
    parts: list[str] = []
    parent: type[Section] = Job
    children: list[type[Section]] = [Job]
    for part in location:
        if isinstance(part, int):
            parts.append(str(part))
            continue
        if len(children) > 1 and part in PLAIN_FORMS:
            continue
        if not children:
            continue  # It names a member of a union of plain types.
        if len(children) > 1:
            chosen = [one for one in children if part in (one.__name__, *type_names(one))]
            # An unknown type is a user's own, which is the union's last member.
            children = chosen or children[-1:]
            continue
        parts.append(part)
        (parent,) = children
        field = parent.fields_by_key().get(part)
        children = list(sections_in(field.annotation)) if field else []
    return _Place(".".join(parts), parent, children)


def _fix_for_unknown(name: str, parent: type[Section]) -> str:
    """Says which other section has a key of this name, or else suggests one of `parent`'s."""
    # For each top-level key with a section that has this name, the `type`s of those that do.
    homes: dict[str, list[str]] = {}
    for key, field in Job.model_fields.items():
        for section in sections_in(field.annotation):
            if name in section.fields_by_key():
                homes.setdefault(key, []).extend(type_names(section))
    if not homes:
        return suggest(name, parent.fields_by_key())

    def unlikeliness(key: str) -> tuple[bool, bool]:
        # Another type of the same section is the likeliest, and a section without types the next.
        is_elsewhere = parent not in sections_in(Job.model_fields[key].annotation)
        has_types = bool(homes[key])
        return is_elsewhere, has_types

    home = min(homes, key=unlikeliness)
    if homes[home]:
        return f"It belongs under '{home}' (type {', '.join(homes[home])})."
    return f"It belongs under '{home}'."
