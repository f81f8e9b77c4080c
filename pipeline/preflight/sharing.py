"""Runs the costly checks of a submit, and for a sweep only once for the jobs that are alike."""

import hashlib
import json
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import xxhash

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight.tuning import untuned

Result = TypeVar("Result")

# Weights and rows. A check may replace such a file, but never writes into it.
LINKED_SUFFIXES = (".safetensors", ".arrow")


class Checks:
    """Runs each check of one job. None is shown the job's tuning keys, unless it asks for them."""

    are_shared = False

    def run(
        self,
        name: str,
        check: Callable[[Inputs], Result],
        inputs: Inputs,
        sees: Collection[str] = (),
    ) -> Result:
        """Returns the result of a check, which may also change the files of the inputs.

        All that it knows of the job must come from its argument, or be a part of its `name`.
        """
        return check(Inputs(untuned(inputs.job, but=sees), inputs.folder))


class _Outcome(NamedTuple):
    result: Any
    # The files as the check left them, if it changed any.
    folder: Path | None


class SharedChecks(Checks):
    """Repeats a check's outcome if it is shown the same job and the same files as before.

    The jobs' folders get links into `scratch`, and must be on its disk.
    """

    are_shared = True

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._outcomes: dict[tuple[str, str, str], _Outcome] = {}

    def run(
        self,
        name: str,
        check: Callable[[Inputs], Result],
        inputs: Inputs,
        sees: Collection[str] = (),
    ) -> Result:
        folder = inputs.folder
        shown = untuned(inputs.job, but=sees)
        files = _fingerprint(folder)
        key = (name, repr(shown.as_fields()), files)
        if key not in self._outcomes:
            result = check(Inputs(shown, folder))
            kept = None
            if _fingerprint(folder) != files:
                kept = folder.rename(self._scratch / f"checked-{len(self._outcomes)}")
            self._outcomes[key] = _Outcome(result, kept)
        outcome = self._outcomes[key]
        if outcome.folder:
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(outcome.folder, folder, symlinks=True, copy_function=link_or_copy)
        return cast(Result, outcome.result)


def link_or_copy(source: str, target: str) -> None:
    """Copies a file of a job's inputs, but only links to it if that is as good."""
    file = Path(source)
    if file.suffix in LINKED_SUFFIXES:
        Path(target).symlink_to(file.resolve())
    else:
        shutil.copyfile(source, target)


def _fingerprint(folder: Path) -> str:
    """Describes a folder by where each link leads, and by what each other file has in it."""
    files = {
        str(file.relative_to(folder)): str(file.resolve()) if file.is_symlink() else _digest(file)
        for file in sorted(folder.rglob("*"))
        if file.is_file()
    }
    return json.dumps(files)


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return str(hashlib.file_digest(stream, cast(Any, xxhash.xxh3_128)).hexdigest())


ALONE = Checks()
