"""Copies and loads what a job names as `file.py:name` or `module:name`."""

import ast
import importlib
import importlib.util
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rollq.schemas.errors import InputError, suggest

_folders_on_path: list[str] = []


def copy_code(reference: str, include: Sequence[str], key: str, target: Path) -> None:
    """Copies the file, the modules beside it that it imports, and what `include` matches."""
    source = Path(reference.rpartition(":")[0])
    if not source.name.endswith(".py"):
        return
    if not source.is_file():
        raise InputError(
            f"{key}: there is no file {source}. A path in a job file is relative to it."
        )
    root, pending = source.parent, [source]
    for pattern in include:
        inside = pattern and not Path(pattern).is_absolute() and ".." not in Path(pattern).parts
        matches = [path for path in root.glob(pattern) if path.is_file()] if inside else []
        if not matches:
            raise InputError(f"{key}: `include` has '{pattern}', which matches no file in {root}.")
        pending += matches
    while pending:
        file = pending.pop()
        copy = target / file.relative_to(root)
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
            pending += _local_imports(file, root) if file.suffix == ".py" else []


def load_object(reference: str, folder: Path) -> Any:
    """Imports from the copy in `folder`, or from the installed packages."""
    source, _, name = reference.rpartition(":")
    if source.endswith(".py"):
        file = folder / Path(source).name
        # The folder is in the store, which is written once.
        sys.dont_write_bytecode = True
        _switch_to(folder)
        # Under a name of its own, in case the file is called math.py.
        spec = importlib.util.spec_from_file_location(f"rollq_user_{file.stem}", file)
        assert spec
        assert spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        module = importlib.import_module(source)
    if not hasattr(module, name):
        names = [other for other, value in vars(module).items() if callable(value)]
        fix = suggest(name, names) if names else "It defines no function."
        raise InputError(f"{Path(source).name} has no '{name}'. {fix}")
    return getattr(module, name)


def _switch_to(folder: Path) -> None:
    """A worker outlives a job, whose helper modules must not stand in for the next job's."""
    while _folders_on_path:
        earlier = _folders_on_path.pop()
        sys.path.remove(earlier)
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(f"{earlier}/"):
                del sys.modules[name]
    _folders_on_path.append(str(folder))
    sys.path.insert(0, str(folder))


def _local_imports(file: Path, root: Path) -> Iterator[Path]:
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError):
        return  # Importing it will report the line.
    for node in nodes:
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules = [node.module]
        for top in (module.partition(".")[0] for module in modules):
            yield from root.glob(f"{top}.py")
            yield from root.glob(f"{top}/**/*.py")
