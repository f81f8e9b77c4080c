"""Reads and writes job files, and applies dotted overrides."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from rollq.schemas.job_errors import explain

# The key that a bare value stands for, as in `model: some/model`.
SHORT_FORMS = {"model": "path", "algorithm": "type"}

FILE_KEYS = {("data", "train"), ("data", "eval")}
FOLDER_OR_HUB_KEYS = {("model", "path"), ("rewards", "model"), ("lora", "adapter")}
CODE_KEYS = {("rewards", "function"), ("algorithm", "type")}


def load_job(path: Path, overrides: Sequence[str] = ()) -> Job:
    """The job in a YAML or JSON file, with its paths made absolute."""
    try:
        fields = _parse(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(
            f"cannot read the job file {path}: {error.strerror}. "
            "Give a YAML file, or example:arithmetic."
        ) from None
    if not isinstance(fields, dict):
        raise InputError(f"{path} is no job file: it needs the keys model, data and rewards.")
    if fields.get("lora", {}) is None:
        raise InputError("lora: it is empty. Write `lora: {}` for the defaults, or remove it.")
    fields.setdefault("name", path.stem)
    job = with_overrides(fields, overrides)
    overridden = [override.partition("=")[0] for override in overrides]

    def locate(key: str, written: str) -> Path:
        given = Path(written).expanduser()
        typed_in_shell = any(f"{key}.".startswith(f"{other}.") for other in overridden)
        beside_file = path.parent / given
        if typed_in_shell and (given.exists() or not beside_file.exists()):
            return given.resolve()
        return beside_file.resolve()

    return _with_absolute_paths(job, locate)


def with_overrides(fields: dict[str, Any], overrides: Sequence[str]) -> Job:
    _expand_short_forms(fields)
    for override in overrides:
        apply_override(fields, override)
    try:
        return Job.model_validate(fields)
    except ValidationError as error:
        raise InputError(explain(error)) from None


def dump_job(job: Job) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 4096
    yaml.dump({key: value for key, value in job.model_dump().items() if value is not None}, text)
    return text.getvalue()


def apply_override(fields: dict[str, Any], override: str) -> str:
    """Applies `dotted.key=value` in place, and returns the key."""
    key, equals, text = override.partition("=")
    parts = key.split(".")
    if not equals or not all(parts):
        raise InputError(f"'{override}' is no override. Write key=value, such as train.steps=10.")
    node: Any = fields
    for depth, part in enumerate(parts):
        parent = ".".join(parts[:depth])
        index: str | int = part
        if isinstance(node, list):
            if not part.isdecimal() or int(part) >= len(node):
                raise InputError(
                    f"{key}: {parent} is a list of {len(node)}. "
                    f"Name an entry by its position from 0, such as {parent}.0."
                )
            index = int(part)
        elif not isinstance(node, dict):
            raise InputError(f"{key}: {parent} has no keys of its own. Write {parent}=value.")
        elif node.get(part) is None:
            node[part] = {}
        if depth < len(parts) - 1:
            node = node[index]
    node[index] = _parse(text, key)
    _expand_short_forms(fields)
    return key


def _parse(source: str | bytes, origin: str) -> Any:
    try:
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


def _expand_short_forms(fields: dict[str, Any]) -> None:
    for section, key in SHORT_FORMS.items():
        if isinstance(fields.get(section), str):
            fields[section] = {key: fields[section]}


def _with_absolute_paths(job: Job, locate: Callable[[str, str], Path]) -> Job:
    fields = job.model_dump()
    sections = {name: section for name, section in fields.items() if isinstance(section, dict)}
    sections |= {f"rewards.{index}": reward for index, reward in enumerate(fields["rewards"])}
    for name, section in sections.items():
        for key, written in section.items():
            place = (name.partition(".")[0], key)
            if place in FILE_KEYS and written:
                section[key] = str(locate(f"{name}.{key}", written))
            elif place in FOLDER_OR_HUB_KEYS and written:
                folder = locate(f"{name}.{key}", written)
                if folder.exists() or written.startswith((".", "~")):
                    section[key] = str(folder)
            elif place in CODE_KEYS and (source := written.rpartition(":")[0]).endswith(".py"):
                section[key] = f"{locate(f'{name}.{key}', source)}{written.removeprefix(source)}"
    return Job.model_validate(fields)
