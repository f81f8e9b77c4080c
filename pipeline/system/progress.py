"""Keeps when a piece of work last got on, to tell a hung unit from a long one."""

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar


class Progress:
    """The time at which one piece of work last got on."""

    def __init__(self) -> None:
        self.note()

    def note(self) -> None:
        self._noted_at = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._noted_at


# For work that is no unit's, and for a rank, whose whole process serves one unit at a time.
_OF_PROCESS = Progress()
_current = ContextVar("progress", default=_OF_PROCESS)


@contextlib.contextmanager
def counting_for(progress: Progress) -> Iterator[None]:
    """Has the progress that this thread notes in the block count for that work, and no other."""
    progress.note()
    previous = _current.set(progress)
    try:
        yield
    finally:
        _current.reset(previous)


def current_progress() -> Progress:
    return _current.get()


def note_progress() -> None:
    _current.get().note()


def seconds_without_progress() -> float:
    return _current.get().idle_seconds
