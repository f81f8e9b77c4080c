"""A version of the policy, as a stage is given it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Version:
    number: int
    # For caches: two attempts at one step have one number, but may differ.
    key: str
    # Fetches the files, and is only called by a process that does not hold the weights.
    open: Callable[[], AbstractContextManager[Path]] | None


# Writes some weights to an empty folder. Another thread may call it, until the next update.
Save = Callable[[Path], None]

START = Version(0, "start", None)
