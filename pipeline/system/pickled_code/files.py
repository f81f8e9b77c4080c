"""Stores and loads the functions and classes that a job was given in memory."""

import functools
import pickle
from pathlib import Path
from typing import Any

from rollq.schemas.errors import InputError, RollqError, describe
from rollq.schemas.given import THIS_PYTHON, Given, now_given, object_named, python_of

# The file that cloudpickle gives the code that it has sent, as tracebacks show it.
PICKLED_FILE_NAME = "<dynamic-code>"
ENVIRONMENT_FILE = "environment.all.pickle"


def write_pickle(code_name: str, key: str, target: Path) -> None:
    """Pickles the object of this name into a folder. `key` is the job's key that errors name."""
    from rollq.pipeline.system.pickled_code.pickling import pickled

    given = now_given() or Given()
    is_shared = code_name in given.of_environment and key.startswith("environment.")
    names = sorted(given.of_environment) if is_shared else [code_name]
    try:
        content, digest = pickled({name: object_named(name) for name in names}, given.token)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    except Exception as error:
        raise InputError(
            f"{key}: it uses something that cannot be sent to a worker ({describe(error)}). Make "
            "any client, connection or lock inside the function."
        ) from None
    target.mkdir(parents=True, exist_ok=True)
    file = target / (ENVIRONMENT_FILE if is_shared else _file_name(code_name))
    file.write_bytes(content)
    # `rollq compare` goes by this, as the pickles of the same code differ.
    file.with_suffix(".digest").write_text(digest, encoding="utf-8")


def load_pickle(code_name: str, folder: Path) -> Any:
    """Returns the object of this name, from the folder that `write_pickle` wrote it to."""
    check_python(code_name)
    own_file = folder / _file_name(code_name)
    return _objects_in(own_file if own_file.exists() else folder / ENVIRONMENT_FILE)[code_name]


def check_python(code_name: str) -> None:
    """Refuses code that another version of Python has pickled, as its bytecode would crash."""
    needed = python_of(code_name)
    if needed not in (None, THIS_PYTHON):
        raise RollqError(
            f"{code_name} runs only on {needed}, and this is {THIS_PYTHON}. Use that version, or "
            "put the code in a file."
        )


def _file_name(code_name: str) -> str:
    return f"{code_name.rpartition(':')[2]}.pickle"


@functools.lru_cache(maxsize=1)
def _objects_in(file: Path) -> dict[str, Any]:
    """Loads a file once for all of its objects, which so share their globals."""
    objects: dict[str, Any] = pickle.loads(file.read_bytes())
    return objects
