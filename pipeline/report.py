"""What a stage says about one unit besides its batch, and the measuring of it."""

import contextlib
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from pydantic import BaseModel, Field

from rollq.schemas.metrics import Metrics


class RewardFailures(BaseModel):
    count: int
    first_cause: str


class Report(BaseModel):
    """The ledger parses hundreds at each change, and a factory is quicker than copying `{}`."""

    seconds: float = 0.0
    peak_memory_mb: float = 0.0
    oom_splits: int = 0
    # Of `seconds`, those spent on getting a version ready, and what came from the store for it.
    load_seconds: float = 0.0
    load_bytes: int = 0
    # By kind, so that a job keeps the first warning of each kind and not one a step.
    warnings: dict[str, str] = Field(default_factory=dict)
    # Rollouts on which each reward failed. In the batch they look like those that it skipped.
    reward_failures: dict[str, RewardFailures] = Field(default_factory=dict)
    # Rollouts that each reward was given.
    reward_rollouts: dict[str, int] = Field(default_factory=dict)
    # Rollouts that each reward model could not read whole.
    reward_truncations: dict[str, int] = Field(default_factory=dict)
    # Groups whose rewards differ. Dynamic sampling goes on until a step has enough.
    informative_groups: int = 0
    metrics: Metrics = Field(default_factory=dict)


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
