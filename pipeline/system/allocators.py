"""Sets how a process of our own collects garbage and gets memory for host tensors."""

import atexit
import ctypes
import gc
import os
from pathlib import Path

# glibc's numbers for the free bytes at which malloc shrinks its heap, and for the size from which
# it maps memory afresh.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
TRIMMED_FROM_BYTES = 2**30
# The size of a huge page. Mapping a smaller tensor afresh would cost a fault for each 4 KiB.
MAPPED_FROM_BYTES = 2**21


def tune_allocators() -> None:
    """Tunes the garbage collector and malloc. Call it before the process imports torch.

    What the user's environment sets is left alone.
    """
    # Keeps the collector off the imports' million objects, which takes a third off start and exit.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    # glibc would keep freed tensors of up to 32 MB, in holes that the next ones seldom fit.
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        mallopt(M_MMAP_THRESHOLD, MAPPED_FROM_BYTES)
    # Else it would give the heap's end back after each layer, and fault it in again for the next.
    if mallopt and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        mallopt(M_TRIM_THRESHOLD, TRIMMED_FROM_BYTES)
    # Torch asks for huge pages only if it is told to.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def imports_are_done() -> None:
    """Exempts the objects that exist so far from garbage collection.

    A full collection, as before loading a version, then takes milliseconds.
    """
    gc.freeze()
