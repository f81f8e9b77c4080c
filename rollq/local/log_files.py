"""Keeps the logs of this machine's processes small, and reads their ends."""

import contextlib
import os
from pathlib import Path

MAX_LOG_BYTES = 10 * 10**6
ROTATION_SECONDS = 1
MAX_LINE_BYTES = 2000


def rotate(log: Path) -> None:
    """Moves the end of a log that has grown too large to NAME.log.1, and empties the log.

    It stays the same file, as a process and its children have it open for appending.
    """
    with contextlib.suppress(FileNotFoundError):
        if log.stat().st_size > MAX_LOG_BYTES:
            end = _end_of(log, MAX_LOG_BYTES)
            os.truncate(log, 0)  # First, as the disk may be full.
            _older(log).write_bytes(end)


def last_line(log: Path) -> str:
    """Returns the last line of a log, even if it has just been rotated."""
    for file in (log, _older(log)):
        with contextlib.suppress(FileNotFoundError):
            text = _end_of(file, MAX_LINE_BYTES).decode(errors="replace").strip()
            if text:
                return text.rpartition("\n")[2]
    return ""


def _older(log: Path) -> Path:
    return log.with_name(f"{log.name}.1")


def _end_of(file: Path, most_bytes: int) -> bytes:
    with file.open("rb") as stream:
        size = stream.seek(0, os.SEEK_END)
        stream.seek(max(0, size - most_bytes))
        return stream.read(most_bytes)
