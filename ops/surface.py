"""Lists rollq's public surface: all that a program written against a release may rely on.

Each entry is one small promise, so a compatible change only adds entries, and a breaking change
loses one. Running this file adds the new entries to tests/released/surface.txt, and never removes
any. tests/released/test_surface.py fails while an entry is lost or not listed.
"""

import ast
import dataclasses
import inspect
import json
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import typer

import rollq
from ops.reference import metric_tables
from rollq import examples
from rollq.cli import app
from rollq.pipeline.preflight.dry_run.prompts import PERCENTILES
from rollq.pipeline.preflight.dry_run.survey import Survey
from rollq.schemas import metrics
from rollq.schemas.job import Job
from rollq.schemas.job_file import SHORT_FORMS
from rollq.schemas.json_schema import job_schema
from rollq.schemas.rollouts import exported_schema
from rollq.workers import settings

LISTING = Path(__file__).parent.parent / "tests/released/surface.txt"

# Marks an entry that names all that a caller must give. Requiring less keeps that promise.
REQUIRES = " requires only: "
NOTHING = "nothing"

# The special methods that count as public members of a class.
SPECIAL_METHODS = {"__init__", "__call__", "__enter__", "__exit__", "__iter__", "__len__"}

# Jobs that together have every rollout column, with the names that the metrics' templates have.
FULL_JOBS = [
    Job.model_validate(
        {
            "model": {"path": "some/model"},
            "data": {"train": [{"path": "train.jsonl", "name": "SOURCE"}]},
            "rewards": [{"type": "math", "name": "NAME"}],
        }
        | sections
    )
    for sections in (
        {"algorithm": {"type": "ppo"}},
        {"algorithm": {"type": "sft"}},
        {"algorithm": {"type": "distill", "teacher": {"path": "a"}}},
        {"environment": {"tools": ["python"]}},
    )
]
ALL_COLUMNS = {field.name: field.type for job in FULL_JOBS for field in exported_schema(job)}

# The keys of a row of `rollq compare --json`, beside the settings that differ.
COMPARE_KEYS = (
    *("id", "best", "rank", "group", "metric", "value", "low", "high", "value_step"),
    *("start_value", "recent_reward", "state", "step", "steps", "name", "sweep", "error"),
    "caveats",
)


def current_entries() -> set[str]:
    """Returns the entries of the code as it is."""
    return {
        *command_entries(typer.main.get_command(app), "rollq"),
        *variable_entries(inspect.getsource(settings)),
        *job_entries(json.loads(job_schema())),
        *example_entries(),
        *metric_entries(),
        *column_entries(),
        *json_entries(),
        *python_entries({name: getattr(rollq, name) for name in [*rollq.__all__, "__version__"]}),
    }


def read_listing(listing: Path = LISTING) -> set[str]:
    return set(listing.read_text(encoding="utf-8").splitlines())


def add_to_listing(entries: set[str], listing: Path = LISTING) -> None:
    lines = sorted(read_listing(listing) | entries)
    listing.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def lost_entries(listed: set[str], current: set[str]) -> list[str]:
    """Returns the listed entries whose promise the current entries do not keep."""
    return sorted(entry for entry in listed - current if not _is_relaxed(entry, current))


def _requires(subject: str, names: Iterable[str]) -> str:
    return f"{subject}{REQUIRES}{', '.join(sorted(names)) or NOTHING}"


def _required_names(entry: str) -> set[str]:
    _, _, names = entry.partition(REQUIRES)
    return set(names.split(", ")) - {NOTHING}


def _is_relaxed(entry: str, current: set[str]) -> bool:
    """Returns whether an entry says what is required, and only a part of that still is."""
    if REQUIRES not in entry:
        return False
    subject, _, _ = entry.partition(REQUIRES)
    successors = [other for other in current if other.startswith(subject + REQUIRES)]
    return any(_required_names(other) <= _required_names(entry) for other in successors)


def command_entries(command: Any, words: str) -> Iterator[str]:
    """Yields the arguments and options of the command that `words` runs, and its subcommands."""
    subject = f"command {words}"
    yield subject
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    options = [p for p in command.params if p.param_type_name == "option"]
    required = [option.opts[0] for option in options if option.required]
    for position, argument in enumerate(arguments, start=1):
        name = re.sub(r"[\[\]]|\.\.\.", "", argument.metavar or argument.name.upper())
        yield f"{subject} argument {position} is {name}"
        if argument.nargs == -1:
            yield f"{subject} argument {position} may be repeated"
        if argument.required:
            required.append(f"argument {position}")
    for option in options:
        for flag in (*option.opts, *option.secondary_opts):
            yield f"{subject} {flag} takes {'no' if option.is_flag else 'a'} value"
    yield _requires(subject, required)
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from command_entries(subcommand, f"{words} {word}")


def variable_entries(source: str) -> Iterator[str]:
    """Yields the environment variables that some source code names in a string of their own."""
    for node in ast.walk(ast.parse(source)):
        is_string = isinstance(node, ast.Constant) and isinstance(node.value, str)
        if is_string and re.fullmatch(r"ROLLQ_\w+|MLFLOW_TRACKING_URI", node.value):
            yield f"variable {node.value}"


def job_entries(schema: dict[str, Any]) -> Iterator[str]:
    """Yields the keys of a job file with what each accepts, from its JSON Schema."""
    definitions = schema.get("$defs", {})
    yield _requires("job", schema.get("required", ()))
    for key, value in schema["properties"].items():
        yield from _value_entries(f"job {key}", value, definitions)
    for section, key in SHORT_FORMS.items():
        yield f"job {section} given as a string is short for {section}.{key}"


def _value_entries(key: str, value: dict[str, Any], definitions: dict[str, Any]) -> Iterator[str]:
    """Yields what a key accepts. `key[]` is an entry of a list, and `key.*` of a free mapping."""
    if "$ref" in value:
        value = definitions[value["$ref"].removeprefix("#/$defs/")]
    forms = value.get("anyOf") or value.get("oneOf")
    if forms:
        for form in forms:
            yield from _value_entries(key, form, definitions)
        return
    choices = _choices(value)
    if choices:
        yield from (f"{key} may be {choice}" for choice in choices)
        return
    json_type = value.get("type", "anything")
    yield f"{key} accepts {json_type}"
    if json_type == "number":
        yield f"{key} accepts integer"  # So that widening an integer to a number loses nothing.
    elif json_type == "array":
        yield from _value_entries(f"{key}[]", value["items"], definitions)
    elif "properties" in value:
        yield from _section_entries(key, value, definitions)
    elif json_type == "object":
        by_pattern = value.get("patternProperties", {})
        for inner in (*by_pattern.values(), value.get("additionalProperties")):
            if isinstance(inner, dict):
                yield from _value_entries(f"{key}.*", inner, definitions)


def _section_entries(
    key: str, section: dict[str, Any], definitions: dict[str, Any]
) -> Iterator[str]:
    """Yields the keys of a section, once for each `type` that selects it."""
    keys = dict(section["properties"])
    subjects = [key]
    if "type" in keys:
        type_names = _choices(keys.pop("type")) or ["file.py:name"]
        subjects = [f"{key}(type={type_name})" for type_name in type_names]
    for subject in subjects:
        yield _requires(subject, section.get("required", ()))
        for inner_key, value in keys.items():
            yield from _value_entries(f"{subject}.{inner_key}", value, definitions)


def _choices(value: dict[str, Any]) -> list[Any]:
    return [value["const"]] if "const" in value else value.get("enum", [])


def example_entries() -> Iterator[str]:
    for job_file in Path(examples.__file__).parent.glob("*/job.yaml"):
        yield f"example {job_file.parent.name}"


def metric_entries() -> Iterator[str]:
    """Yields every metric as a template and for each stage, and what else MLflow shows by name."""
    for table in metric_tables().values():
        yield from (f"metric {metric}" for metric in table)
    yield from (f"metric {metric}" for job in FULL_JOBS for metric in metrics.catalogue(job))
    yield from (f"histogram {name}" for name in metrics.HISTOGRAMS)
    yield from (f"mlflow table column {name}" for name in metrics.ROLLOUT_TABLE_COLUMNS)


def column_entries() -> Iterator[str]:
    for name, kind in ALL_COLUMNS.items():
        yield f"column {name} is {kind}"


def json_entries() -> Iterator[str]:
    """Yields the keys that each command's `--json` prints. `[]` is an entry of a list."""
    yield from output_entries("json rollq check: ", Survey)
    for part in ("train", "eval"):
        yield from (f"json rollq check: .{part}.tokens.{name}" for name in PERCENTILES)
    yield from output_entries("json rollq jobs: ", list[rollq.JobStatus])
    yield from output_entries("json rollq status: ", rollq.JobStatus)
    yield from output_entries("json rollq worker list: ", list[rollq.WorkerStatus])
    yield from (f"json rollq compare: [].{key}" for key in COMPARE_KEYS)
    yield "json rollq eval: .METRIC"
    for column in ALL_COLUMNS:
        yield f"json rollq rollouts: [][].{column}"


def output_entries(path: str, annotation: Any) -> Iterator[str]:
    """Yields the keys and enumerated values of the JSON that a value of this type is printed as."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if dataclasses.is_dataclass(annotation):
        types = get_type_hints(annotation)
        for field in dataclasses.fields(annotation):
            yield f"{path}.{field.name}"
            yield from output_entries(f"{path}.{field.name}", types[field.name])
    elif origin is Literal:
        yield from (f"{path} may be {choice}" for choice in arguments)
    elif origin is list:
        yield from output_entries(f"{path}[]", arguments[0])
    elif origin is dict:
        key_type, value_type = arguments
        yield from (f"{path}.{key}" for key in get_args(key_type))
        yield from output_entries(f"{path}.*", value_type)
    else:
        for member in arguments:  # It is a union, or a plain type with no arguments.
            yield from output_entries(path, member)


def python_entries(public: Mapping[str, Any]) -> Iterator[str]:
    """Yields the package's public names, with the signatures and members of what they name."""
    for name, value in public.items():
        subject = f"python {name}"
        yield subject
        if inspect.isclass(value):
            yield from _class_entries(subject, value, public)
        elif callable(value):
            yield from _parameter_entries(subject, value)


def _class_entries(subject: str, cls: type, public: Mapping[str, Any]) -> Iterator[str]:
    """Yields a class's public bases and its members, wherever among its bases they are defined."""
    for base in cls.__mro__[1:-1]:
        if base.__module__ == "builtins" or public.get(base.__name__) is base:
            yield f"{subject} is a subclass of {base.__name__}"
    abstract_methods = getattr(cls, "__abstractmethods__", ())
    yield _requires(f"{subject} subclass", abstract_methods)
    for name in _member_names(cls):
        member = inspect.getattr_static(cls, name, None)
        if isinstance(member, classmethod | staticmethod):
            yield f"{subject}.{name} is a method"
            yield f"{subject}.{name} may be called on the class"
            yield from _parameter_entries(f"{subject}.{name}", getattr(cls, name))
        elif inspect.isfunction(member):
            yield f"{subject}.{name} is a method"
            yield from _parameter_entries(f"{subject}.{name}", member, skip_self=True)
        else:
            # A field, an instance attribute and a property all read alike.
            yield f"{subject}.{name} is an attribute"


def _member_names(cls: type) -> set[str]:
    """Returns the public members that a class and its bases from the same package define."""
    package, _, _ = cls.__module__.partition(".")
    names: set[str] = set()
    for base in cls.__mro__:
        if base.__module__.partition(".")[0] == package:
            names.update(vars(base), inspect.get_annotations(base), _assigned_to_self(base))
    return {name for name in names if not name.startswith("_") or name in SPECIAL_METHODS}


def _assigned_to_self(cls: type) -> Iterator[str]:
    """Yields each NAME of a `self.NAME = …` in a class's source."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        is_assignment = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_assignment and ast.unparse(node.value) == "self":
            yield node.attr


def _parameter_entries(
    subject: str, function: Callable[..., Any], *, skip_self: bool = False
) -> Iterator[str]:
    """Yields each way in which each parameter can be given, and its default."""
    parameters = list(inspect.signature(function).parameters.values())
    if skip_self:
        del parameters[0]
    required = []
    for position, parameter in enumerate(parameters, start=1):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{subject} takes {parameter.kind.description} arguments"
            continue
        named = f"{subject}({parameter.name})"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{named} is at position {position}"
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"{named} may be given by name"
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            yield f"{named} defaults to {parameter.default!r}"
    yield _requires(subject, required)


if __name__ == "__main__":
    add_to_listing(current_entries())
