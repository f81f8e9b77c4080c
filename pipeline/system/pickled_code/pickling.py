"""Pickles a user's code so that it runs on any worker, and in any later release."""

import contextlib
import functools
import hashlib
import io
import operator
import pkgutil
import site
import sys
from collections.abc import Iterator
from importlib.metadata import packages_distributions
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from rollq.schemas.errors import InputError

# Code is small. More than this is data or a model, which every process would load.
MAX_BYTES = 100_000_000
CACHED_FUNCTION = type(functools.cache(len))


def pickled(value: object, job_token: str) -> tuple[bytes, str]:
    """Returns a value's pickle, and a digest that the same code has in another process too."""
    with _own_modules_by_value():
        content = _dump(_Pickler, value, job_token)
        return content, hashlib.sha256(_dump(_PlacelessPickler, value, "")).hexdigest()


def _dump(kind: type["_Pickler"], value: object, job_token: str) -> bytes:
    buffer = _LimitedBuffer()
    pickler = kind(buffer)
    pickler.job_token = job_token
    pickler.dump(value)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    job_token: str

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CACHED_FUNCTION) and _is_sent_whole(value.__module__):
            # It would go by a name that no worker has.
            return operator.call, (_Cache(**value.cache_parameters()), value.__wrapped__)
        if not isinstance(value, type):
            return super().reducer_override(value)
        if value.__module__.startswith("rollq.") and value.__name__ in sys.modules["rollq"].__all__:
            return pkgutil.resolve_name, (f"rollq:{value.__name__}",)  # Its module may move.
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or "skeleton" not in reduced[0].__name__:
            return reduced
        # Loading a class overwrites any that has its id here, which must not be the user's own.
        make, (*description, class_id, extra), *state = reduced
        return make, (*description, self.own_id(class_id), extra), *state

    def own_id(self, class_id: str) -> str | None:
        return f"{self.job_token}-{class_id}"


class _PlacelessPickler(_Pickler):
    """Leaves out what differs for the same code: the ids of classes, and line numbers."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return tuple, ((value.co_code, value.co_consts, value.co_names, value.co_varnames),)
        return super().reducer_override(value)

    def own_id(self, class_id: str) -> None:
        return None


class _Cache:
    """Is loaded as the decorator that gives a function an empty cache."""

    def __init__(self, maxsize: int | None, typed: bool) -> None:
        self._settings = maxsize, typed

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.lru_cache, self._settings


class _LimitedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_BYTES:
            raise InputError(
                f"it takes along over {MAX_BYTES // 10**6} MB, such as a data set or a model in a "
                "global variable. Put the data in the rows, and load a model inside the function."
            )
        return super().write(data)


def _is_sent_whole(module: str) -> bool:
    return module == "__main__" or module in cloudpickle.list_registry_pickle_by_value()


@contextlib.contextmanager
def _own_modules_by_value() -> Iterator[None]:
    """Has the code of the user's own modules pickled during the block, as no worker has them."""
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [module for module in _own_modules() if module.__name__ not in registered]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _own_modules() -> list[ModuleType]:
    """Lists the imported modules of Python source that are neither Python's nor installed."""
    installed = {"rollq", *sys.stdlib_module_names, *packages_distributions()}
    package_folders = (*site.getsitepackages(), site.getusersitepackages())
    modules = []
    for name, module in sys.modules.copy().items():
        # Through __dict__, as asking a lazy module for an attribute may import more.
        fields = getattr(module, "__dict__", {})
        file = str(fields.get("__file__"))
        is_own = file.endswith(".py") and not file.startswith(package_folders)
        if is_own and fields.get("__name__") == name and name.partition(".")[0] not in installed:
            modules.append(module)
    return modules
