"""The GPUs that this process may use, as nvidia-smi tells, which needs no torch and no CUDA."""

import os
import subprocess
from typing import NamedTuple

QUERY = ["--query-gpu=index,uuid,utilization.gpu,memory.used", "--format=csv,noheader,nounits"]


class Gpu(NamedTuple):
    # For CUDA_VISIBLE_DEVICES.
    name: str
    busy_percent: float | None = None
    memory_mb: float | None = None


def visible_gpus() -> list[Gpu]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return []
    try:
        table = subprocess.check_output(["nvidia-smi", *QUERY], text=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [row for line in table.splitlines() if len(row := line.split(", ")) == 4]
    gpus = []
    for name in map(str.strip, listed.split(",")) if listed else [row[0] for row in rows]:
        readings = [row[2:] for row in rows if name == row[0] or row[1].startswith(name)]
        if not (name and (readings or name.startswith("MIG-"))):
            break  # As CUDA does.
        gpus.append(Gpu(name, *map(_number, readings[0])) if readings else Gpu(name))
    return gpus


def _number(text: str) -> float | None:
    return float(text) if text.isdecimal() else None
