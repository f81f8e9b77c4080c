"""Copies and loads what a job names as `file.py:name` or `module:name`."""

import ast
import importlib
import importlib.util
import shutil
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from rollq.schemas.errors import InputError, suggest

# A user's file is imported under a name of its own, in case it is called math.py.
MODULE_PREFIX = "rollq_user_"
# The folder of user's code that is on sys.path, once there is one.
_folders_on_path: list[str] = []


def copy_code(code_name: str, include: Sequence[str], key: str, target: Path) -> None:
    """Copies a user's file, the modules beside it that it imports, and what `include` matches.

    An installed module is not copied. `key` is the job's key that errors name.
    """
    source = Path(code_name.rpartition(":")[0])
    if not source.name.endswith(".py"):
        return
    if not source.is_file():
        raise InputError(
            f"{key}: there is no file {source}. A path in a job file is relative to it."
        )
    root = source.parent
    pending = [source]
    for pattern in include:
        matches = _files_matching(pattern, root)
        if not matches:
            raise InputError(f"{key}: `include` has '{pattern}', which matches no file in {root}.")
        pending += matches
    while pending:
        file = pending.pop()
        copy = target / file.relative_to(root)
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
            if file.suffix == ".py":
                pending += _local_imports(file, root)


def load_object(code_name: str, folder: Path) -> Any:
    """Imports the object that `code_name` names, from the copy in `folder` or a package."""
    source, _, name = code_name.rpartition(":")
    if source.endswith(".py"):
        module = _import_file(folder / Path(source).name)
    else:
        module = importlib.import_module(source)
    if not hasattr(module, name):
        names = [other for other, value in vars(module).items() if callable(value)]
        fix = suggest(name, names) if names else "It defines no function."
        raise InputError(f"{Path(source).name} has no '{name}'. {fix}")
    return getattr(module, name)


def raised_in_user_code(error: BaseException) -> bool:
    """Returns whether the error's traceback passes through a file that a job names."""
    frames = [frame for frame, _line in traceback.walk_tb(error.__traceback__)]
    return any(str(frame.f_globals.get("__name__")).startswith(MODULE_PREFIX) for frame in frames)


def _import_file(file: Path) -> ModuleType:
    # The folder is in the store, which is written once.
    sys.dont_write_bytecode = True
    _switch_to(file.parent)
    spec = importlib.util.spec_from_file_location(f"{MODULE_PREFIX}{file.stem}", file)
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def _switch_to(folder: Path) -> None:
    """Puts a folder on sys.path, and forgets the earlier one and the modules that came from it.

    A worker outlives a job, whose helper modules must not stand in for the next job's.
    """
    while _folders_on_path:
        earlier = _folders_on_path.pop()
        sys.path.remove(earlier)
        for name, module in list(sys.modules.items()):
            # Through __dict__, as asking a lazy module for an attribute may import more.
            file = getattr(module, "__dict__", {}).get("__file__")
            if str(file).startswith(f"{earlier}/"):
                del sys.modules[name]
    _folders_on_path.append(str(folder))
    sys.path.insert(0, str(folder))


def _files_matching(pattern: str, root: Path) -> list[Path]:
    """Lists the files that a glob matches under `root`. One that leads out of it matches none."""
    if not pattern or Path(pattern).is_absolute() or ".." in Path(pattern).parts:
        return []
    return [path for path in root.glob(pattern) if path.is_file()]


def _local_imports(file: Path, root: Path) -> Iterator[Path]:
    """Yields the files of the modules and packages in `root` that a file imports."""
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError):
        return  # Importing it will name the line.
    for node in nodes:
        for module in _modules_imported_by(node):
            top_level = module.partition(".")[0]
            yield from root.glob(f"{top_level}.py")
            yield from root.glob(f"{top_level}/**/*.py")


def _modules_imported_by(node: ast.AST) -> list[str]:
    """Lists the modules that a statement imports by their absolute names."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom) and node.module and not node.level:
        return [node.module]
    return []
