"""Times a command with all that it starts, and prints a figure with its spread."""

import contextlib
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

READING_SECONDS = 0.2
# The user's own pool, which a measured command must not reach.
OWN_SETTINGS = ("ROLLQ_STORE", "ROLLQ_REDIS_URL", "MLFLOW_TRACKING_URI")


@dataclass
class Measured:
    """The wall time and the peak memory of one command."""

    seconds: float
    # The highest sum over its processes, with a page that they share counted once.
    peak_gb: float


def measure(command: Sequence[str], settings: Mapping[str, str]) -> Measured:
    """Runs a command on the CPU, with `settings` in its environment. Raises if it fails."""
    environment = {name: value for name, value in os.environ.items() if name not in OWN_SETTINGS}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1", **settings}
    started = time.perf_counter()
    peak = 0
    highest_resident = 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                resident = sum(member.memory_info().rss for member in tree)
                # The exact size is read only at a new peak: it walks every page, which is slow.
                if resident > 1.01 * highest_resident:
                    peak = max(peak, sum(map(_proportional_size, tree)))
                    highest_resident = resident
            time.sleep(READING_SECONDS)
        log.seek(0)
        if process.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{log.read()[-3000:]}")
    return Measured(time.perf_counter() - started, peak / 1e9)


def _proportional_size(process: psutil.Process) -> int:
    """Returns a process's bytes with its share of shared pages, or else its resident size."""
    rollup = Path(f"/proc/{process.pid}/smaps_rollup")
    with contextlib.suppress(OSError, TypeError):
        return int(re.search(r"^Pss:\s*(\d+) kB", rollup.read_text(), re.MULTILINE)[1]) * 1024
    return int(process.memory_info().rss)


def show(label: str, values: Iterable[float]) -> None:
    """Prints one figure as a row of a Markdown table."""
    print(f"| {label} | {spread(values)} |", flush=True)


def spread(values: Iterable[float]) -> str:
    """Formats the median of the values, with the lowest and the highest."""
    ordered = sorted(values)
    middle = f"{statistics.median(ordered):.3g}"
    return f"{middle} ({ordered[0]:.3g} to {ordered[-1]:.3g})" if len(ordered) > 1 else middle
