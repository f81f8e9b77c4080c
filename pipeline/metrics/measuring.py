"""Measures a unit's time and peak memory, for its report."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from rollq.pipeline.system.memory import cuda_in_use
from rollq.schemas.report import Report


@contextlib.contextmanager
def measured() -> Iterator[Report]:
    """Yields a report, and afterwards fills in the block's time and peak memory."""
    report = Report()
    started = time.perf_counter()
    _reset_peak_memory()
    yield report
    report.peak_memory_mb = max(report.peak_memory_mb, _peak_memory_bytes() / 2**20)
    report.seconds = time.perf_counter() - started


@contextlib.contextmanager
def loading(report: Report) -> Iterator[None]:
    """Adds the block's time to what the report counts as loading weights."""
    started = time.perf_counter()
    yield
    report.load_seconds += time.perf_counter() - started


def _reset_peak_memory() -> None:
    cuda = cuda_in_use()
    if cuda:
        cuda.reset_peak_memory_stats()
    with contextlib.suppress(OSError):
        # On Linux, this resets the process's peak resident size.
        Path("/proc/self/clear_refs").write_text("5")


def _peak_memory_bytes() -> int:
    """Returns the peak on the GPU if one is in use, else the process's peak or present size."""
    cuda = cuda_in_use()
    if cuda:
        cuda.synchronize()
        return int(cuda.max_memory_allocated())
    with contextlib.suppress(OSError):
        peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        if peak:
            return int(peak[1]) * 1024
    return int(psutil.Process().memory_info().rss)
