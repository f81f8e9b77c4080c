"""Writes the tables of commands, job-file keys and metrics into docs/, between their markers."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from rollq.cli import app
from rollq.schemas import metrics
from rollq.schemas.sections.algorithms import PRESETS
from rollq.schemas.sections.section import Section

DOCS = Path(__file__).parent.parent / "docs"
MARKED = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(name: str) -> str:
    """Of a dictionary of the metric catalogue, a class of the job file, `presets` or commands."""
    if name.startswith("commands:"):
        rows = [row for path in name.partition(":")[2].split(",") for row in _command_rows(path)]
        return "\n".join(["| command | option | what it does |", "|---|---|---|", *rows, ""])
    if name.isupper():
        rows = [f"| `{metric}` | {text} |" for metric, text in getattr(metrics, name).items()]
        return "\n".join(["| metric | meaning |", "|---|---|", *rows, ""])
    if name == "presets":
        rows = [
            f"| `{kind}` | {', '.join(f'`{key}: {value}`' for key, value in changes.items())} |"
            for kind, changes in PRESETS.items()
            if changes
        ]
        return "\n".join(["| `type` | changes |", "|---|---|", *rows, ""])
    section = next(found for found in _subclasses(Section) if found.__name__ == name)
    fields = {key: section.model_fields[key] for key in section.__annotations__ if key != "type"}
    rows = [_key_row(key, field) for key, field in fields.items() if field.description]
    return "\n".join(["| key | default | meaning |", "|---|---|---|", *rows, ""])


def up_to_date(page: Path) -> str:
    return MARKED.sub(lambda found: found[1] + table(found[2]) + found[3], page.read_text())


def _command_rows(path: str) -> Iterator[str]:
    command = typer.main.get_command(app)
    for word in path.split("_"):
        command = command.commands[word]
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    names = [p.metavar if p.required or "[" in p.metavar else f"[{p.metavar}]" for p in arguments]
    yield f"| `{' '.join(['rollq', *path.split('_'), *names])}` | | {command.help} |"
    for option in (p for p in command.params if p not in arguments):
        kind = "VALUE" if option.min is None and not isinstance(option.default, int) else "N"
        usage = option.opts[0] if option.is_flag else f"{option.opts[0]} {option.metavar or kind}"
        default = (
            "" if option.default is None or option.is_flag else f" Default: `{option.default}`."
        )
        yield f"| | `{usage}` | {option.help}{default} |"


def _subclasses(base: type[Section]) -> Iterator[type[Section]]:
    for section in base.__subclasses__():
        yield section
        yield from _subclasses(section)


def _key_row(key: str, field: FieldInfo) -> str:
    # One of several lines is described in words.
    default = None if "\n" in str(field.default) else field.default
    shown = (
        "required" if field.is_required() else "" if default is None else f"`{json.dumps(default)}`"
    )
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    listed = (
        f" One of {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else ""
    )
    return f"| `{key}` | {shown.replace(chr(34), '')} | {field.description}{listed} |"


if __name__ == "__main__":
    for file in DOCS.glob("*.md"):
        file.write_text(up_to_date(file))
