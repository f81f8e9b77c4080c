"""Imports what a job names as `file.py:name` or `module:name`, as Python itself would."""

import contextlib
import importlib
import importlib.util
import os
import site
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from rollq.pipeline.system.pickled_code.files import PICKLED_FILE_NAME, load_pickle
from rollq.schemas.errors import InputError, suggest
from rollq.schemas.given import is_given

# The folder of each job's code that this process has imported from. The last is on sys.path.
_code_folders: list[Path] = []
# What was put on sys.path for it.
_search_path: list[str] = []
# The file or module whose top level is running, if any.
_being_imported: list[str] = []


def load_object(code_name: str, folder: Path) -> Any:
    """Imports the object that `code_name` names, from the copy in `folder` or a package."""
    source, _, name = code_name.rpartition(":")
    with _importing(Path(source).name):
        if is_given(code_name):
            return load_pickle(code_name, folder)
        if source.endswith(".py"):
            module = _import_copy(Path(source), folder)
        else:
            module = importlib.import_module(source)
    if not hasattr(module, name):
        names = [other for other, value in vars(module).items() if callable(value)]
        fix = suggest(name, names) if names else "It defines no function."
        raise InputError(f"{Path(source).name} has no '{name}'. {fix}")
    return getattr(module, name)


def share_with_children(code_name: str, folder: Path) -> None:
    """Lets any Python that this process starts import the copy of a user's file."""
    source = Path(code_name.rpartition(":")[0])
    if source.suffix != ".py":
        return
    _switch_to(folder, find_copy(source, folder))
    ahead = [entry for entry in _search_path if entry == sys.path[0]]
    os.environ["PYTHONPATH"] = os.pathsep.join([*ahead, *filter(None, [os.getenv("PYTHONPATH")])])
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"


def refuse_while_importing(call: str) -> None:
    """Raises if a job's own code starts a job at its top level, which would never end."""
    if _being_imported:
        raise InputError(
            f"{_being_imported[-1]} calls {call} while it is being imported. Put that call under "
            '`if __name__ == "__main__":`.'
        )


def raised_in_user_code(error: BaseException) -> bool:
    """Returns whether the error's traceback passes through code that was stored for a job."""
    places = [*_code_folders, Path(PICKLED_FILE_NAME)]
    files = [Path(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(file.is_relative_to(place) for file in files for place in places)


@contextlib.contextmanager
def _importing(name: str) -> Iterator[None]:
    _being_imported.append(name)
    try:
        yield
    finally:
        _being_imported.pop()


def _import_copy(source: Path, folder: Path) -> ModuleType:
    # The folder is in the store, which is written once.
    sys.dont_write_bytecode = True
    copy = find_copy(source, folder)
    _switch_to(folder, copy)
    parts = [part for part in copy.with_suffix("").parts if part != "__init__"]
    if str(folder.parent) in _search_path:
        parts.insert(0, folder.name)
    name = ".".join(part.replace(".", "_") for part in parts or [folder.name])
    is_hidden = (folder / copy.with_suffix("") / "__init__.py").is_file()
    if is_hidden:
        name += "_"
    if name in sys.modules or not (is_hidden or "." in copy.stem):
        return importlib.import_module(name)
    # No import statement can name a reward.v2.py, or a rewards.py beside the package rewards.
    spec = importlib.util.spec_from_file_location(name, folder / copy)
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def find_copy(source: Path, folder: Path) -> Path:
    """Returns where in `folder` the copy of a file is, which is below its packages' folders."""
    endings = (Path(*source.parts[start:]) for start in range(1, len(source.parts)))
    return next((ending for ending in endings if (folder / ending).is_file()), Path(source.name))


def _switch_to(folder: Path, copy: Path) -> None:
    """Puts a folder of code on sys.path, in place of the earlier one."""
    if _code_folders[-1:] == [folder]:
        return
    _forget_earlier_code()
    _code_folders.append(folder)
    if _name_is_taken(copy):
        # A math.py must not hide Python's, so it is imported as a module of its folder.
        last = [folder, folder.parent]
    else:
        last = []
        _search_path.append(str(folder))
        sys.path.insert(0, str(folder))
    if copy.parent.name:
        # As a script could, a file in a package may import its neighbours by their bare names.
        last.append(folder / copy.parent)
    _search_path.extend(map(str, last))
    sys.path.extend(map(str, last))
    importlib.invalidate_caches()


def _name_is_taken(copy: Path) -> bool:
    """Tells whether a file, or its outermost package, has the name of some other module."""
    name = copy.parts[0].removesuffix(".py")
    if name in sys.stdlib_module_names or name in sys.modules or name == "__init__":
        return True
    if copy.parent.name or "." in name:
        return False  # A package that is installed too is the user's own, of which this is a copy.
    other = importlib.util.find_spec(name)
    return bool(other and str(other.origin).startswith(tuple(site.getsitepackages())))


def _forget_earlier_code() -> None:
    """Forgets an earlier job's modules, which must not stand in for those of the next."""
    while _search_path:
        sys.path.remove(_search_path.pop())
    # Only `copy` is one step. Listing its items may let another thread import meanwhile.
    for name, module in sys.modules.copy().items():
        # Through __dict__, as asking a lazy module for an attribute may import more.
        fields = getattr(module, "__dict__", {})
        place = f"{fields.get('__file__') or fields.get('__path__')}"
        if any(f"{folder}/" in place or f"{folder}'" in place for folder in _code_folders[-1:]):
            del sys.modules[name]
