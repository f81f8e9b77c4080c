"""What a worker uses of its machine, under the names of MLflow's system metrics."""

import contextlib
import time

import psutil

from rollq.pipeline.system.gpus import visible_gpus

READING_SECONDS = 10.0

ByWorker = dict[str, dict[str, float]]


class Usage:
    """Of this process and its children, such as vLLM, ranks and rewards."""

    def __init__(self) -> None:
        self._readings: dict[str, float] = {}
        self._read_at, self._cpu_seconds = time.monotonic(), _family()[0]

    def read(self) -> dict[str, float]:
        """Afresh only now and then, as it starts a program and goes through every process."""
        if self._readings and time.monotonic() - self._read_at < READING_SECONDS:
            return self._readings
        (cpu_seconds, memory), now = _family(), time.monotonic()
        # A child that has ended takes its share with it.
        cores = max(0.0, cpu_seconds - self._cpu_seconds) / max(1.0, now - self._read_at)
        readings: dict[str, float | None] = {
            "cpu_utilization_percentage": 100 * cores,
            "memory_usage_megabytes": memory / 1e6,
            "system_memory_usage_percentage": psutil.virtual_memory().percent,
        }
        for number, gpu in enumerate(visible_gpus()):
            readings[f"gpu_{number}_utilization_percentage"] = gpu.busy_percent
            readings[f"gpu_{number}_memory_usage_megabytes"] = gpu.memory_mb
        self._readings = {name: round(v, 1) for name, v in readings.items() if v is not None}
        self._read_at, self._cpu_seconds = now, cpu_seconds
        return self._readings


def _family() -> tuple[float, int]:
    seconds, memory, process = 0.0, 0, psutil.Process()
    for member in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            seconds += sum(member.cpu_times()[:2])
            memory += member.memory_info().rss
    return seconds, memory
