"""Writes the tables of commands, job-file keys, metrics and columns into docs/.

A page asks for a table with `<!-- table: NAME -->`, and gets it before the next `<!-- end -->`.
"""

import inspect
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from rollq.cli import app
from rollq.schemas import metrics
from rollq.schemas.rollouts import COLUMNS
from rollq.schemas.sections.algorithms.base import AlgorithmBase
from rollq.schemas.sections.algorithms.grpo import PRESETS
from rollq.schemas.sections.section import Section

DOCS = Path(__file__).parent.parent / "docs"
MARKED = re.compile(r"(?P<start><!-- table: (?P<name>\S+) -->\n).*?(?P<end><!-- end -->)", re.S)

# The cells of one line of a table.
Row = tuple[str, ...]


def up_to_date(page: Path) -> str:
    """Returns a page's text with each of its marked tables made afresh."""

    def with_new_table(found: re.Match[str]) -> str:
        return found["start"] + table(found["name"]) + found["end"]

    return MARKED.sub(with_new_table, page.read_text())


def table(name: str) -> str:
    """Returns the Markdown table that a marker names.

    The name is `commands:run,worker_start` for commands, `presets`, `columns`, a dictionary of the
    metric catalogue such as `PER_STAGE`, or a class of the job file such as `TrainConfig`.
    """
    if name.startswith("commands:"):
        paths = name.removeprefix("commands:").split(",")
        rows = [row for path in paths for row in _command_rows(path.split("_"))]
        return _markdown(("command", "option", "what it does"), rows)
    if name == "presets":
        return _markdown(("`type`", "changes"), _preset_rows())
    if name == "columns":
        return _markdown(("column", "meaning"), _meaning_rows(COLUMNS))
    if name.isupper():
        return _markdown(("metric", "meaning"), _meaning_rows(metric_tables()[name]))
    section = next(found for found in _subclasses(Section) if found.__name__ == name)
    return _markdown(("key", "default", "meaning"), _key_rows(section))


def metric_tables() -> dict[str, dict[str, str]]:
    """Returns each dictionary of the metric catalogue, and of each algorithm's own metrics."""
    modules = {metrics, *map(inspect.getmodule, _subclasses(AlgorithmBase))}
    return {
        name: value
        for module in modules
        for name, value in vars(module).items()
        if name.isupper() and isinstance(value, dict) and all("/" in key for key in value)
    }


def _markdown(header: Row, rows: Iterable[Row]) -> str:
    rule = "|" + "---|" * len(header) + "\n"
    return _line(header) + rule + "".join(map(_line, rows))


def _line(cells: Row) -> str:
    padded = [f" {cell} " if cell else " " for cell in cells]
    return f"|{'|'.join(padded)}|\n"


def _meaning_rows(meanings: Mapping[str, str]) -> list[Row]:
    return [(f"`{name}`", meaning) for name, meaning in meanings.items()]


def _preset_rows() -> Iterator[Row]:
    for type_name, changes in PRESETS.items():
        if changes:
            listed = ", ".join(f"`{key}: {value}`" for key, value in changes.items())
            yield f"`{type_name}`", listed


def _command_rows(words: list[str]) -> Iterator[Row]:
    """Yields a row for the command that these words name, and one for each of its options."""
    command = typer.main.get_command(app)
    for word in words:
        command = command.commands[word]
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    options = [p for p in command.params if p.param_type_name == "option"]
    usage = " ".join(["rollq", *words, *map(_argument_usage, arguments)])
    yield f"`{usage}`", "", command.help
    for option in options:
        meaning = option.help
        if option.default is not None and not option.is_flag:
            meaning += f" Default: `{option.default}`."
        yield "", f"`{_option_usage(option)}`", meaning


def _argument_usage(argument: Any) -> str:
    """Returns an argument as a usage line has it, in brackets if it is optional."""
    if argument.required or "[" in argument.metavar:
        return argument.metavar
    return f"[{argument.metavar}]"


def _option_usage(option: Any) -> str:
    """Returns an option's flag, with a placeholder for its value if it takes one."""
    flag = option.opts[0]
    if option.is_flag:
        return flag
    if option.metavar:
        return f"{flag} {option.metavar}"
    is_number = option.min is not None or isinstance(option.default, int)
    return f"{flag} N" if is_number else f"{flag} VALUE"


def _subclasses(base: type[Section]) -> Iterator[type[Section]]:
    for section in base.__subclasses__():
        yield section
        yield from _subclasses(section)


def _key_rows(section: type[Section]) -> Iterator[Row]:
    """Yields a row for each key that a section declares itself. The pages explain `type`."""
    for key in section.__annotations__:
        if key != "type" and key in section.model_fields:
            field = section.model_fields[key]
            yield f"`{field.alias or key}`", _default(field), _meaning(field)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    # A section's defaults are in its own table, and a default of several lines is put in words.
    if field.default is None or isinstance(field.default, Section) or "\n" in str(field.default):
        return ""
    unquoted = json.dumps(field.default).replace('"', "")
    return f"`{unquoted}`"


def _meaning(field: FieldInfo) -> str:
    """Returns a key's description, and its choices unless the description names them all."""
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    quoted = [f"`{choice}`" for choice in choices]
    if all(choice in field.description for choice in quoted):
        return field.description
    return f"{field.description} One of {', '.join(quoted)}."


if __name__ == "__main__":
    for file in DOCS.glob("*.md"):
        file.write_text(up_to_date(file))
