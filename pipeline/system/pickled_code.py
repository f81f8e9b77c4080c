"""Stores and loads the functions and classes that a job was given in memory."""

import functools
import io
import pickle
import site
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from rollq.schemas.errors import InputError, RollqError, describe
from rollq.schemas.given import THIS_PYTHON, now_given, object_named, python_of

# The file that cloudpickle gives the code that it has sent, as tracebacks show it.
FILE_NAME = "<dynamic-code>"
ENVIRONMENT_FILE = "environment.all.pickle"
# Code is small. More than this is data or a model, which every process would load.
MAX_BYTES = 100_000_000


def write_pickle(code_name: str, key: str, target: Path) -> None:
    """Pickles the object of this name into a folder. `key` is the job's key that errors name."""
    given = now_given()
    is_shared = given and code_name in given.of_environment and key.startswith("environment.")
    names = sorted(given.of_environment) if given and is_shared else [code_name]
    try:
        content = _pickled({name: object_named(name) for name in names})
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    except Exception as error:
        raise InputError(
            f"{key}: it uses something that cannot be sent to a worker ({describe(error)}). Make "
            "any client, connection or lock inside the function."
        ) from None
    target.mkdir(parents=True, exist_ok=True)
    (target / (ENVIRONMENT_FILE if is_shared else _file_name(code_name))).write_bytes(content)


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


class _LimitedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_BYTES:
            raise InputError(
                f"it takes along over {MAX_BYTES // 10**6} MB, such as a data set or a model in a "
                "global variable. Put the data in the rows, and load a model inside the function."
            )
        return super().write(data)


def _pickled(objects: dict[str, object]) -> bytes:
    """Pickles objects with the code of any module of the user's own, which no worker has."""
    import cloudpickle

    registered = cloudpickle.list_registry_pickle_by_value()
    own_modules = [module for module in _own_modules() if module.__name__ not in registered]
    for module in own_modules:
        cloudpickle.register_pickle_by_value(module)
    buffer = _LimitedBuffer()
    try:
        cloudpickle.dump(objects, buffer)
    finally:
        for module in own_modules:
            cloudpickle.unregister_pickle_by_value(module)
    return buffer.getvalue()


def _own_modules() -> list[ModuleType]:
    """Lists the imported modules of Python source that are neither Python's nor installed."""
    from importlib.metadata import packages_distributions

    installed = {"rollq", *sys.stdlib_module_names, *packages_distributions()}
    package_folders = (*site.getsitepackages(), site.getusersitepackages())
    modules = []
    for name, module in list(sys.modules.items()):
        # Through __dict__, as asking a lazy module for an attribute may import more.
        fields = getattr(module, "__dict__", {})
        file = str(fields.get("__file__"))
        is_own = file.endswith(".py") and not file.startswith(package_folders)
        if is_own and fields.get("__name__") == name and name.partition(".")[0] not in installed:
            modules.append(module)
    return modules
