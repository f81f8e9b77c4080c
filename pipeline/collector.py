"""Keeps Python's garbage collector off the million objects that importing torch leaves."""

import atexit
import gc


def collect_less_often() -> None:
    """For a process of our own, before its imports. That takes a third off its start and exit."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


def imports_are_done() -> None:
    """A full collection, as before loading a version, then takes milliseconds."""
    gc.freeze()
