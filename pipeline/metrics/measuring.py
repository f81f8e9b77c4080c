"""Measures a unit's time and peak memory, for its report."""

import contextlib
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from rollq.schemas.report import Report


@contextlib.contextmanager
def measured() -> Iterator[Report]:
    """A report whose time and peak memory are those of the block."""
    report, started = Report(), time.perf_counter()
    _reset_peak_memory()
    yield report
    report.peak_memory_mb = max(report.peak_memory_mb, _peak_memory_bytes() / 2**20)
    report.seconds = time.perf_counter() - started


@contextlib.contextmanager
def loading(report: Report) -> Iterator[None]:
    started = time.perf_counter()
    yield
    report.load_seconds += time.perf_counter() - started


def _reset_peak_memory() -> None:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _peak_memory_bytes() -> int:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
        return int(torch.cuda.max_memory_allocated())
    with contextlib.suppress(OSError):
        if peak := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(peak[1]) * 1024
    return int(psutil.Process().memory_info().rss)
