"""Copies the file of a job's `file.py:name`, with its package and what it imports."""

import ast
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollq.pipeline.system.pickled_code.files import write_pickle
from rollq.schemas.errors import InputError
from rollq.schemas.given import is_given, stored_code_for


def copy_code(
    code_name: str,
    include: Sequence[str],
    key: str,
    target: Path,
    *,
    as_a_script: bool = False,
) -> None:
    """Copies a user's file, its package, the local modules that they import, and `include`.

    `target` takes the place of the folder from which Python would import the file. An installed
    module is not copied, and code in memory is pickled. `key` is the job's key that errors name.
    With `as_a_script`, the file is copied without its package, unless it has relative imports.
    """
    stored = stored_code_for(key)
    if stored:
        _copy_stored(stored, target)
        return
    if is_given(code_name):
        if include:
            raise InputError(
                f"{key}: `include` names files beside the code's own, and this code is in memory. "
                "Read them into a variable that it uses."
            )
        write_pickle(code_name, key, target)
        return
    source = Path(code_name.rpartition(":")[0])
    if not source.name.endswith(".py"):
        return
    if not source.is_file():
        raise InputError(
            f"{key}: there is no file {source}. A path in a job file is relative to it."
        )
    root = _import_root(source, as_a_script)
    pending = [source]
    if root != source.parent:
        pending += _modules_in(root / source.relative_to(root).parts[0])
    for pattern in include:
        matches = _files_matching(pattern, source.parent, root)
        if not matches:
            raise InputError(
                f"{key}: `include` has '{pattern}', which matches no file in {source.parent}."
            )
        pending += matches
    while pending:
        file = pending.pop()
        copy = target / file.relative_to(root)
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
            if file.suffix == ".py":
                pending += _local_imports(file, root)


def _copy_stored(stored: Path, target: Path) -> None:
    """Copies what another job has stored of the code, which is nothing for an installed module."""
    if stored.exists():
        shutil.copytree(stored, target, copy_function=shutil.copyfile, dirs_exist_ok=True)


def _import_root(source: Path, as_a_script: bool) -> Path:
    """Returns the folder above a file's outermost package, or the file's own if it is in none.

    A folder is a package if it has an __init__.py, or if the file's imports treat it as one.
    """
    folders = list(source.parents)
    imports = list(_imports_of(source))
    depth = max((level for _, level in imports), default=0)
    by_name = [module.split(".") for module, level in imports if not level]
    neighbours = {name for name, *_ in by_name if any(_modules_named(name, source.parent))}
    # Only a script imports its neighbours by their bare names.
    if not depth and (as_a_script or neighbours - {source.stem}):
        return source.parent
    for above, folder in enumerate(folders, start=1):
        # The folder's name may be that of an installed package, which has other modules.
        inner = [parts[1] for parts in by_name if parts[0] == folder.name and parts[1:]]
        if any(any(_modules_named(name, folder)) for name in inner):
            depth = max(depth, above)
            break
    depth = min(depth, len(folders) - 1)
    while (folders[depth] / "__init__.py").is_file() and folders[depth].name.isidentifier():
        depth += 1
    return folders[depth]


def _files_matching(pattern: str, folder: Path, root: Path) -> list[Path]:
    """Lists the files that a glob matches from `folder`, but none that is outside `root`."""
    if not pattern or Path(pattern).is_absolute():
        return []
    paths = [Path(os.path.normpath(path)) for path in folder.glob(pattern) if path.is_file()]
    return [path for path in paths if path.is_relative_to(root)]


def _local_imports(file: Path, root: Path) -> Iterator[Path]:
    """Yields the files of the modules and packages in `root` that a file imports by name."""
    for module, level in _imports_of(file):
        if not level:
            yield from _modules_named(module.partition(".")[0], root)


def _modules_named(name: str, folder: Path) -> Iterator[Path]:
    """Yields the file of a module in a folder, or the files of a package there."""
    if (folder / f"{name}.py").is_file():
        yield folder / f"{name}.py"
    yield from _modules_in(folder / name)


def _modules_in(package: Path) -> Iterator[Path]:
    """Yields a package's files, but none in a virtual environment or a folder such as `.git`."""
    for folder, inner_folders, names in os.walk(package):
        if "pyvenv.cfg" in names:
            inner_folders.clear()
            continue
        inner_folders[:] = filter(str.isidentifier, inner_folders)
        files = (Path(folder, name) for name in names if name.endswith(".py"))
        yield from filter(Path.is_file, files)


def _imports_of(file: Path) -> Iterator[tuple[str, int]]:
    """Yields the dotted name of each thing that a file imports, and its number of leading dots."""
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError):
        return  # Importing it will name the line.
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((alias.name, 0) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module or ''}.{alias.name}", node.level) for alias in node.names)
