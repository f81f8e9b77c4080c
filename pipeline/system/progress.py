"""Keeps when this process last got on with its work, to tell a hung unit from a long one."""

import time

_last_progress_at = time.monotonic()


def note_progress() -> None:
    global _last_progress_at
    _last_progress_at = time.monotonic()


def seconds_without_progress() -> float:
    return time.monotonic() - _last_progress_at
