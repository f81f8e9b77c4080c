"""Measures what a worker uses of its machine, under the names of MLflow's system metrics."""

import contextlib
import time
from typing import NamedTuple

import psutil

from rollq.pipeline.system.cgroups import host_memory
from rollq.pipeline.system.gpus import visible_gpus

READING_SECONDS = 10.0

# Each worker's readings, by their names.
ByWorker = dict[str, dict[str, float]]


class _Totals(NamedTuple):
    """What this process and all its descendants use."""

    cpu_seconds: float
    memory_bytes: int


class Usage:
    """A meter for this process and its children, such as vLLM, ranks and rewards."""

    def __init__(self) -> None:
        self._readings: dict[str, float] = {}
        self._read_at = time.monotonic()
        self._cpu_seconds = _totals().cpu_seconds

    def read(self) -> dict[str, float]:
        """Returns the readings of CPU, memory and GPUs.

        They are taken afresh only every READING_SECONDS, as that goes through every process and
        asks the GPUs' driver.
        """
        if self._readings and time.monotonic() - self._read_at < READING_SECONDS:
            return self._readings
        totals = _totals()
        now = time.monotonic()
        # The total can fall, as a child that has ended takes its share with it.
        cpu_seconds = max(0.0, totals.cpu_seconds - self._cpu_seconds)
        cores = cpu_seconds / max(1.0, now - self._read_at)
        readings: dict[str, float | None] = {
            "cpu_utilization_percentage": 100 * cores,
            "memory_usage_megabytes": totals.memory_bytes / 1e6,
            "system_memory_usage_percentage": host_memory().percent,
        }
        for number, gpu in enumerate(visible_gpus()):
            readings[f"gpu_{number}_utilization_percentage"] = gpu.busy_percent
            readings[f"gpu_{number}_memory_usage_megabytes"] = gpu.memory_mb
        self._readings = {
            name: round(value, 1) for name, value in readings.items() if value is not None
        }
        self._read_at = now
        self._cpu_seconds = totals.cpu_seconds
        return self._readings


def _totals() -> _Totals:
    cpu_seconds = 0.0
    memory_bytes = 0
    this_process = psutil.Process()
    for process in (this_process, *this_process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            cpu_seconds += times.user + times.system
            memory_bytes += process.memory_info().rss
    return _Totals(cpu_seconds, memory_bytes)
