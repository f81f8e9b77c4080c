"""A version of the policy, as a stage is given it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Version:
    """The policy's weights after `number` steps, and the way to fetch them."""

    number: int
    # What caches know it by: two attempts at one step have one number, but may differ.
    key: str
    # Fetches the version's folder, for a process that has not loaded it. None for version 0.
    open: Callable[[], AbstractContextManager[Path]] | None


# Writes some weights to an empty folder. Another thread may call it, until the next update.
Save = Callable[[Path], None]

# Version 0, the model that the job starts from.
START = Version(number=0, key="start", open=None)
