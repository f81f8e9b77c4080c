"""Reads and writes job files, and applies dotted overrides."""

import glob
import io
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent

from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from rollq.schemas.job_errors import explain
from rollq.schemas.limits import MAX_JOB_FILE_BYTES, MAX_JOB_FILE_VALUES, MAX_NESTING
from rollq.schemas.metrics import check_stop_rules

# The key that a bare value stands for, as in `model: some/model`.
SHORT_FORMS = {"model": "path", "algorithm": "type"}

FILE_KEYS = {("data", "train"), ("data", "eval")}
FOLDER_OR_HUB_KEYS = {("model", "path"), ("rewards", "model"), ("lora", "adapter")}
CODE_KEYS = {("rewards", "function"), ("algorithm", "type")}


def load_job(path: Path, overrides: Sequence[str] = ()) -> Job:
    """The job in a YAML or JSON file, with its paths made absolute."""
    try:
        with path.open("rb") as file:
            fields = _parse(file.read(MAX_JOB_FILE_BYTES + 1), str(path))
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
        if typed_in_shell and (_exists(given) or not _exists(beside_file)):
            return given.resolve()
        return beside_file.resolve()

    return _with_absolute_paths(job, locate)


def with_overrides(fields: dict[str, Any], overrides: Sequence[str]) -> Job:
    _expand_short_forms(fields)
    for override in overrides:
        apply_override(fields, override)
    try:
        job = Job.model_validate(fields)
    except ValidationError as error:
        raise InputError(explain(error)) from None
    check_stop_rules(job)
    return job


def dump_job(job: Job) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 4096
    yaml.dump({key: value for key, value in job.model_dump().items() if value is not None}, text)
    return text.getvalue()


def apply_override(fields: dict[str, Any], override: str) -> str:
    """Applies `dotted.key=value` in place, and returns the key."""
    key, equals, text = override.partition("=")
    parts = key.split(".")
    if not equals or not all(parts) or len(parts) > MAX_NESTING:
        raise InputError(f"'{override}' is no override. Write key=value, such as train.steps=10.")
    node: Any = fields
    for depth, part in enumerate(parts):
        parent = ".".join(parts[:depth])
        index: str | int = part
        if isinstance(node, list):
            if not part.isdecimal() or len(part) > 9 or int(part) >= len(node):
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
    """On the parser's events, as loading is what takes long."""
    sizes: dict[str | None, tuple[float, float]] = {}
    # For each open collection: its anchor, the values before it, and the deepest level in it.
    open_: list[list[Any]] = [[None, 0, 0]]
    values: float = 0
    for event in YAML(typ="safe", pure=True).parse(source):
        if isinstance(event, CollectionStartEvent):
            sizes.pop(event.anchor, None)
            open_.append([event.anchor, values, len(open_)])
        elif isinstance(event, CollectionEndEvent):
            anchor, before, deepest = open_.pop()
            sizes[anchor] = values - before, deepest - len(open_) + 1
            open_[-1][2] = max(open_[-1][2], deepest)
        elif isinstance(event, AliasEvent):
            endless = any(event.anchor == anchor for anchor, _, _ in open_)
            count, depth = (math.inf, 0) if endless else sizes.get(event.anchor, (0, 0))
            values += count
            open_[-1][2] = max(open_[-1][2], len(open_) - 1 + depth)
        values += 1
        if values > MAX_JOB_FILE_VALUES or open_[-1][2] > MAX_NESTING:
            raise InputError(
                f"{origin}, line {event.start_mark.line + 1}: a job has at most "
                f"{MAX_JOB_FILE_VALUES:,} values, {MAX_NESTING} levels deep. Make it simpler."
            )


def _exists(path: Path) -> bool:
    return os.path.lexists(path) or next(glob.iglob(str(path), recursive=True), None) is not None  # noqa: PTH207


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
            if place in FILE_KEYS and isinstance(written, list):
                section[key] = [str(locate(f"{name}.{key}", one)) for one in written]
            elif isinstance(written, str) and (
                place in FILE_KEYS or (key == "chat_template" and job.data.chat_template_file)
            ):
                section[key] = str(locate(f"{name}.{key}", written))
            elif place in FOLDER_OR_HUB_KEYS and written and section.get("type") != "judge":
                folder = locate(f"{name}.{key}", written)
                if folder.exists() or written.startswith((".", "~")):
                    section[key] = str(folder)
            elif place in CODE_KEYS and (source := written.rpartition(":")[0]).endswith(".py"):
                section[key] = f"{locate(f'{name}.{key}', source)}{written.removeprefix(source)}"
    return Job.model_validate(fields)
