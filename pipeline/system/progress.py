"""When this process last got on with its work, by which a hung unit is told from a long one."""

import time

_last = time.monotonic()


def note_progress() -> None:
    global _last
    _last = time.monotonic()


def seconds_without_progress() -> float:
    return time.monotonic() - _last
