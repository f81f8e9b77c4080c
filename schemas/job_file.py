"""Reads and writes job files, and applies dotted overrides."""

import glob
import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML

from rollq.schemas.errors import InputError
from rollq.schemas.given import is_given
from rollq.schemas.job import Job
from rollq.schemas.job_errors import explain
from rollq.schemas.job_yaml import parse_yaml
from rollq.schemas.limits import MAX_JOB_FILE_BYTES, MAX_NESTING
from rollq.schemas.metrics import check_stop_rules
from rollq.schemas.sections.algorithms.teacher import TeacherModel
from rollq.schemas.sections.model import JOB_PREFIX

# The key that a bare value stands for, as in `model: some/model`.
SHORT_FORMS = {"model": "path", "algorithm": "type"}

# The keys of `train` that give the same thing in two ways.
EITHER_OR = (("steps", "epochs"), ("warmup_steps", "warmup_fraction"))

# A longer position in an override is refused unread, as `int` raises on very long numbers.
MAX_POSITION_DIGITS = 9

# Takes a dotted key and a path as written there, and returns the absolute path.
Locate = Callable[[str, str], Path]


def load_job(path: Path, overrides: Sequence[str] = ()) -> Job:
    """Returns the job in a YAML or JSON file, with its overrides applied and its paths absolute."""
    return job_from(read_fields(path), path.parent, overrides)


def job_from(fields: dict[str, Any], folder: Path, overrides: Sequence[str] = ()) -> Job:
    """Returns the job with these fields and overrides, whose paths are relative to `folder`."""
    job = with_overrides(fields, overrides)

    def locate(key: str, written: str) -> Path:
        """Finds a path beside the job file, or first in the working directory if it was typed."""
        given = Path(written).expanduser()
        beside_file = folder / given
        if is_overridden(key, overrides) and (_exists(given) or not _exists(beside_file)):
            return given.resolve()
        return beside_file.resolve()

    return _with_absolute_paths(job, locate)


def is_overridden(key: str, overrides: Sequence[str]) -> bool:
    """Tells whether an override sets this dotted key, or a section or list that it is in."""
    keys = (override.partition("=")[0] for override in overrides)
    return any(key == other or key.startswith(f"{other}.") for other in keys)


def with_its_starts(job: Job) -> list[Job]:
    """Returns the jobs to train in order: any that `model: job:FILE` names, and then this one."""
    jobs = [job]
    files: list[str] = []
    while jobs[0].model.start_file:
        file = jobs[0].model.start_file
        if file in files:
            raise InputError(f"model: {file} starts from itself. Name a model in it.")
        files.append(file)
        try:
            jobs.insert(0, load_job(Path(file)))
        except InputError as error:
            raise InputError(f"model: in {Path(file).name}, {error}") from None
    return jobs


def starting_from(job: Job, job_id: str | None) -> Job:
    """Returns a job whose model is the result of the job with this id, if there is one."""
    return job.replace(model={"path": JOB_PREFIX + job_id}) if job_id else job


def with_overrides(fields: dict[str, Any], overrides: Sequence[str]) -> Job:
    """Applies overrides to a job's fields in place, and returns the validated job."""
    _expand_short_forms(fields)
    keys = [apply_override(fields, override) for override in overrides]
    _settle_either_or(fields, keys)
    try:
        job = Job.model_validate(fields)
    except ValidationError as error:
        raise InputError(explain(error)) from None
    check_stop_rules(job)
    return job


def dump_job(job: Job) -> str:
    """Returns a job as the YAML of a job file."""
    fields = {key: value for key, value in job.model_dump().items() if value is not None}
    yaml = YAML()
    yaml.width = 4096
    text = io.StringIO()
    yaml.dump(fields, text)
    return text.getvalue()


def apply_override(fields: dict[str, Any], override: str) -> str:
    """Applies `dotted.key=value` to a job's fields in place, and returns the key."""
    key, equals, text = override.partition("=")
    parts = key.split(".")
    if not equals or not all(parts) or len(parts) > MAX_NESTING:
        raise InputError(f"'{override}' is no override. Write key=value, such as train.steps=10.")
    node: Any = fields
    for depth, part in enumerate(parts):
        parent = ".".join(parts[:depth])
        index: str | int = part
        if isinstance(node, list):
            if not _is_position_in(node, part):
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
    node[index] = parse_yaml(text, key)
    _expand_short_forms(fields)
    return key


def _settle_either_or(fields: dict[str, Any], overridden: Sequence[str]) -> None:
    """Lets an override replace the other way to say the same, and refuses both ways at once."""
    train = fields.get("train")
    if not isinstance(train, dict):
        return
    for pair in EITHER_OR:
        if any(train.get(key) is None for key in pair):
            continue
        from_file = [key for key in pair if f"train.{key}" not in overridden]
        if len(from_file) != 1:
            raise InputError(f"train.{pair[0]}, train.{pair[1]}: give only one of the two.")
        del train[from_file[0]]


def _is_position_in(entries: list[Any], text: str) -> bool:
    return text.isdecimal() and len(text) <= MAX_POSITION_DIGITS and int(text) < len(entries)


def read_fields(path: Path) -> dict[str, Any]:
    """Returns what a job file says, with its own name as the job's unless it gives one."""
    try:
        with path.open("rb") as file:
            fields = parse_yaml(file.read(MAX_JOB_FILE_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(
            f"cannot read the job file {path}: {error.strerror}. "
            "Give a YAML file, or example:arithmetic."
        ) from None
    if not isinstance(fields, dict):
        raise InputError(f"{path} is no job file: it needs the keys model, data and rewards.")
    if fields.get("lora", {}) is None:
        raise InputError("lora: it is empty. Write `lora: {}` for the defaults, or remove it.")
    return {"name": path.stem} | fields


def _exists(path: Path) -> bool:
    """Returns whether a path exists, or is a glob that matches something."""
    if os.path.lexists(path):
        return True
    matches = glob.iglob(str(path), recursive=True)  # noqa: PTH207
    return next(matches, None) is not None


def _expand_short_forms(fields: dict[str, Any]) -> None:
    for section, key in SHORT_FORMS.items():
        if isinstance(fields.get(section), str):
            fields[section] = {key: fields[section]}
    algorithm = fields.get("algorithm")
    if isinstance(algorithm, dict) and isinstance(algorithm.get("teacher"), str):
        algorithm["teacher"] = {"path": algorithm["teacher"]}


def _with_absolute_paths(job: Job, locate: Locate) -> Job:
    """Returns a copy of the job in which every key that names a file or folder is absolute."""
    fields = job.as_fields()
    if job.model.start_file:
        fields["model"]["path"] = f"{JOB_PREFIX}{locate('model.path', job.model.start_file)}"
    else:
        fields["model"]["path"] = _absolute_model("model.path", job.model.path, locate)

    data = fields["data"]
    for name in ("train", "eval"):
        data[name] = _absolute_source(f"data.{name}", data[name], locate)
    if job.data.chat_template_file:
        data["chat_template"] = str(locate("data.chat_template", job.data.chat_template_file))

    fields["algorithm"]["type"] = _absolute_code("algorithm.type", job.algorithm.type, locate)
    if isinstance(job.algorithm.taught_by, TeacherModel):
        teacher = fields["algorithm"]["teacher"]
        teacher["path"] = _absolute_model("algorithm.teacher.path", teacher["path"], locate)
    if job.lora and job.lora.adapter:
        fields["lora"]["adapter"] = _absolute_model("lora.adapter", job.lora.adapter, locate)

    environment = fields["environment"]
    if environment:
        for name in filter(environment.get, ("class", "agent")):
            environment[name] = _absolute_code(f"environment.{name}", environment[name], locate)
        environment["tools"] = [
            _absolute_code(f"environment.tools.{index}", tool, locate)
            for index, tool in enumerate(environment["tools"])
        ]

    for index, reward in enumerate(fields["rewards"]):
        key = f"rewards.{index}"
        if reward["type"] == "model":
            reward["model"] = _absolute_model(f"{key}.model", reward["model"], locate)
        elif reward["type"] == "python":
            reward["function"] = _absolute_code(f"{key}.function", reward["function"], locate)
    return Job.model_validate(fields)


def _absolute_source(key: str, source: Any, locate: Locate) -> Any:
    """Makes a data file, or each of a list, absolute. A data set on the hub stays as it is."""
    if isinstance(source, list):
        return [_absolute_source(f"{key}.{at}", entry, locate) for at, entry in enumerate(source)]
    if isinstance(source, dict) and "path" in source:
        return source | {"path": _absolute_source(f"{key}.path", source["path"], locate)}
    if isinstance(source, str) and not is_given(source):
        return str(locate(key, source))
    return source


def _absolute_model(key: str, written: str, locate: Locate) -> str:
    """Makes a model's folder absolute. An id on the hub stays as it is."""
    folder = locate(key, written)
    is_folder = folder.exists() or written.startswith((".", "~"))
    return str(folder) if is_folder else written


def _absolute_code(key: str, written: str, locate: Locate) -> str:
    """Makes the file of `file.py:name` absolute. Any other name stays as it is."""
    source, _, name = written.rpartition(":")
    if not source.endswith(".py"):
        return written
    return f"{locate(key, source)}:{name}"
