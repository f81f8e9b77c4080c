"""Turns pydantic's findings into messages that name the key and the likely fix."""

import reprlib
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rollq.schemas.errors import suggest
from rollq.schemas.job import Job
from rollq.schemas.sections.data import DataConfig
from rollq.schemas.sections.section import Section

# The names that pydantic gives the forms of `data.train`.
SOURCE_FORMS = ("str", "list", "hub")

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


def explain(error: ValidationError) -> str:
    # A misspelt key also shows as a missing one, and it is the better clue.
    details = sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    return "\n".join(_explain_one(detail) for detail in details)


def sections_in(annotation: Any) -> Iterator[type[Section]]:
    """The sections that a field may hold, through lists, unions and `Annotated`."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def type_names(section: type[Section]) -> tuple[str, ...]:
    field = section.model_fields.get("type")
    return (get_args(field.annotation) or ("file.py:name",)) if field else ()


def _explain_one(detail: ErrorDetails) -> str:
    key, owner, held = _follow(detail["loc"])
    kind, given = detail["type"], reprlib.repr(detail["input"])
    name = key.rpartition(".")[2]
    types = [type_name for section in held for type_name in type_names(section)]
    if kind == "extra_forbidden":
        return f"{key}: unknown key. {_fix_for_unknown(name, owner)}"
    if kind == "missing":
        return f"{key}: missing. Add it. {owner.model_fields[name].description or ''}".strip()
    if kind == "union_tag_not_found":
        return f"{key}.type: missing. Choose from: {', '.join(types)}."
    if kind == "union_tag_invalid":
        tag = str(detail["ctx"]["tag"])
        return f"{key}.type: '{tag}' is unknown. {suggest(tag, types)}"
    if kind == "value_error":
        return ": ".join(filter(None, [key, f"{detail['ctx']['error']}."])).replace("?.", "?")
    if kind in EXPECTED_TYPES:
        return f"{key}: expected {EXPECTED_TYPES[kind]}, but got {given}."
    return f"{key}: {detail['msg'].replace('Input should', 'must')}, but got {given}."


def _follow(location: tuple[int | str, ...]) -> tuple[str, type[Section], list[type[Section]]]:
    """The dotted key at a location, the section that has it, and the sections that it may hold."""
    parts: list[str] = []
    owner: type[Section] = Job
    held: list[type[Section]] = [Job]
    for part in location:
        if parts[-1:] in (["train"], ["eval"]) and owner is DataConfig and part in SOURCE_FORMS:
            continue
        if len(held) > 1 and isinstance(part, str):
            # After a union, pydantic names the member that it chose.
            held = [section for section in held if part in type_names(section)] or held[-1:]
            continue
        if isinstance(part, str) and not held:
            continue  # The member of a union of plain types.
        parts.append(str(part))
        if isinstance(part, str):
            owner = held[0]
            field = owner.model_fields.get(part)
            held = list(sections_in(field.annotation)) if field else []
    return ".".join(parts), owner, held


def _fix_for_unknown(name: str, owner: type[Section]) -> str:
    homes = {
        key: [section for section in sections_in(field.annotation) if name in section.model_fields]
        for key, field in Job.model_fields.items()
    }
    # Another type of the same section is the likeliest, and a section without types the next.
    for key in sorted(
        filter(homes.__getitem__, homes),
        key=lambda key: (
            owner not in sections_in(Job.model_fields[key].annotation),
            bool(type_names(homes[key][0])),
        ),
    ):
        kinds = ", ".join(kind for section in homes[key] for kind in type_names(section))
        return f"It belongs under '{key}'" + (f" (type {kinds})." if kinds else ".")
    return suggest(name, owner.model_fields)
