"""Sets how a process of our own collects garbage and gets memory for host tensors."""

import atexit
import ctypes
import gc
import os
import threading
from pathlib import Path

# glibc's number for each of its settings, by the variable with which a user sets it.
MALLOC_SETTINGS = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}
# The size of a huge page. Mapping a smaller tensor afresh would cost a fault for each 4 KiB.
MAPPED_FROM_BYTES = 2**21
# The largest block that glibc can be told to keep in its heap.
MOST_KEPT_BYTES = 2**25
TRIMMED_FROM_BYTES = 2**31 - 1

# Set in a process of our own. A user's program that runs a job inline keeps its settings.
_tuned = threading.Event()


def tune_allocators() -> None:
    """Tunes the garbage collector and malloc. Call it before the process imports torch.

    What the user's environment sets is left alone.
    """
    # Keeps the collector off the imports' million objects, which takes a third off start and exit.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    # glibc would keep freed tensors of up to 32 MB, in holes that the next ones seldom fit.
    _set_malloc("MALLOC_MMAP_THRESHOLD_", MAPPED_FROM_BYTES)
    # Else it would give the heap's end back after each layer, and fault it in again for the next.
    _set_malloc("MALLOC_TRIM_THRESHOLD_", TRIMMED_FROM_BYTES)
    _tuned.set()
    # Torch asks for huge pages only if it is told to.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def keep_freed_tensors() -> None:
    """Has malloc use freed tensors of up to 32 MiB again, which spares page faults for memory."""
    if _tuned.is_set():
        _set_malloc("MALLOC_MMAP_THRESHOLD_", MOST_KEPT_BYTES)


def imports_are_done() -> None:
    """Exempts the objects that exist so far from garbage collection.

    A full collection, as before loading a version, then takes milliseconds.
    """
    gc.freeze()


def _set_malloc(variable: str, value: int) -> None:
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and variable not in os.environ:
        mallopt(MALLOC_SETTINGS[variable], value)
