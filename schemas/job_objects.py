"""Turns a job that was written in Python into what a job file could hold."""

import datetime
import functools
import glob
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rollq.schemas.errors import InputError
from rollq.schemas.given import CODE_ORIGIN, ROWS_ORIGIN, Given, now_given
from rollq.schemas.job_yaml import parse_yaml
from rollq.schemas.limits import MAX_NESTING
from rollq.schemas.sections.sources import FileSource, HubSource

DATA_KEY = re.compile(r"data\.(?P<split>train|eval)(\.\d+)?(\.path)?")
CODE_KEY = re.compile(
    r"rewards\.\d+\.function|algorithm\.type|environment\.(tools\.\d+|class|agent)"
)
# The sections that may be just their code, each with the key that this then has.
BARE_CODE = {r"rewards\.\d+": "function", "algorithm": "type", "environment": "class"}
LIST_KEYS = ("rewards", "environment.tools")
SOURCE_KEYS = {*FileSource.model_fields, *HubSource.model_fields}

# What to write in place of an object, by the name of one of its classes.
FIXES = {
    "Module": "Give the model's name or folder, which for a reward is {'type': 'model', "
    "'model': NAME}.",
    "PeftConfig": "Write {'rank': 16, 'alpha': 32, 'target_modules': [...]}.",
    "DatasetDict": "Give one of its splits, such as dataset['train'].",
    "IterableDataset": "It may never end. Give some of its rows, as list(dataset.take(10_000)).",
    "set": "Its order is not fixed. Give a list.",
}


def as_written(value: Any, key: str = "") -> Any:
    """Returns the value of a job's key in plain types, with a name in place of each object."""
    if key.count(".") > MAX_NESTING:
        raise InputError(f"{key.partition('.')[0]}: it contains itself, or is nested too deeply.")
    _refuse_known_mistakes(value, key)
    data_key = DATA_KEY.fullmatch(key)
    if data_key and _are_rows(value):
        return _given(key).add(value, ROWS_ORIGIN, data_key["split"])
    if data_key and _are_bare_prompts(value):
        raise InputError(f"{key}: give rows as a list of dicts, such as [{{'prompt': 'Hi'}}].")
    if callable(value):
        return _as_code(value, key)
    if isinstance(value, Mapping):
        return _as_section(value, key)
    if isinstance(value, list | tuple | range):
        return [as_written(entry, f"{key}.{index}") for index, entry in enumerate(value)]
    return _as_scalar(value, key)


def overrides_of(values: Mapping[Any, Any]) -> Iterator[str]:
    """Yields KEY=VALUE for each dotted key, and for each key of a section that is given."""
    for key, value in values.items():
        written = as_written(value, str(key))
        if isinstance(written, dict) and written and "." not in str(key):
            yield from (f"{key}.{name}={as_text(one)}" for name, one in written.items())
        else:
            yield f"{key}={as_text(written)}"


def as_text(written: Any) -> str:
    """Returns a plain value as it would be typed after `=`, in quotes only if it needs them."""
    is_simple = isinstance(written, str) and re.fullmatch(r"[\w/][\w/.@-]*(:[\w@-]+)?", written)
    if is_simple and parse_yaml(written, "") == written:
        return str(written)
    # YAML reads JSON, but for some raw characters that are not printed.
    text = json.dumps(written, ensure_ascii=False)
    return re.sub(r"[\x7f-\x9f\u2028\u2029\ufeff]", lambda found: rf"\u{ord(found[0]):04x}", text)


def _refuse_known_mistakes(value: Any, key: str) -> None:
    for kind in type(value).__mro__:
        if kind.__name__ in FIXES:
            raise InputError(
                f"{key}: it cannot be a {type(value).__name__}. {FIXES[kind.__name__]}"
            )


def _are_rows(value: Any) -> bool:
    """Tells a table or a list of rows from paths, and from the entries of a mix."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping) and not _is_a_source(value[0])
    return hasattr(value, "__arrow_c_stream__") or hasattr(value, "with_format")


def _are_bare_prompts(value: Any) -> bool:
    """Tells a dict of columns, or a list of texts that name no file, from a source of data."""
    if isinstance(value, Mapping):
        return not value.keys() & SOURCE_KEYS
    is_text = isinstance(value, list) and bool(value) and isinstance(value[0], str)
    return is_text and " " in value[0] and not glob.glob(os.path.expanduser(value[0]))  # noqa: PTH111, PTH207


def _is_a_source(entry: Mapping[Any, Any]) -> bool:
    where = entry.get("path", entry.get("dataset"))
    return _are_rows(where) or (where is not None and entry.keys() <= SOURCE_KEYS)


def _as_code(value: Any, key: str) -> Any:
    if key in LIST_KEYS:
        return as_written([value], key)
    for pattern, inner_key in BARE_CODE.items():
        if re.fullmatch(pattern, key):
            return as_written({inner_key: value}, key)
    if not CODE_KEY.fullmatch(key):
        raise InputError(
            f"{key}: it cannot be code. Only a reward, a tool, an environment, an agent or an "
            "algorithm can."
        )
    given = _given(key)
    name = given.add(value, CODE_ORIGIN, _name_of(value))
    if key.startswith("environment."):
        given.of_environment.add(name)
    return name


def _name_of(code: Any) -> str:
    while isinstance(code, functools.partial) and not hasattr(code, "__name__"):
        code = code.func
    name = re.sub(r"\W+", "_", getattr(code, "__name__", type(code).__name__)).strip("_")
    return name if name.isidentifier() else "function"


def _as_section(section: Mapping[Any, Any], key: str) -> dict[Any, Any]:
    if re.fullmatch(r"rewards\.\d+", key) and "function" in section:
        section = {"type": "python", **section}
    if DATA_KEY.fullmatch(key) and _are_rows(section.get("dataset")):
        section = {"path" if name == "dataset" else name: one for name, one in section.items()}
    prefix = f"{key}." if key else ""
    return {name: as_written(value, f"{prefix}{name}") for name, value in section.items()}


def _as_scalar(value: Any, key: str) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers and arrays.
        return as_written(value.tolist(), key)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    if DATA_KEY.fullmatch(key):
        fix = "Give a file, a list of dicts, a Dataset, a DataFrame or an Arrow table."
    else:
        fix = "Give what a job file would have: a number, text, a list or a dict."
    raise InputError(f"{key}: it cannot be a {type(value).__name__}. {fix}")


def _given(key: str) -> Given:
    given = now_given()
    if given is None:
        raise InputError(f"{key}: a branch keeps its parent's data and code. Give a job too.")
    return given
