"""Lists the GPUs that this process may use. It asks the driver, so it needs no torch or CUDA."""

import contextlib
import math
import os
import threading
from typing import Any, NamedTuple

import pynvml

DRIVER_TIMEOUT_SECONDS = 10
BYTES_PER_MIB = 2**20

# The threads whose call to the driver did not return in time.
_hung_calls: list[threading.Thread] = []


class Gpu(NamedTuple):
    """A GPU and its readings. A reading that it does not support is None."""

    # What CUDA_VISIBLE_DEVICES calls it: an index, the start of a UUID, or a MIG instance.
    name: str
    busy_percent: float | None = None
    # The MiB in use, without what the driver reserves for itself.
    memory_mb: float | None = None


def visible_gpus() -> list[Gpu]:
    """Returns the GPUs that CUDA_VISIBLE_DEVICES lets this process see, in that order."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed in ("", "-1"):
        return []
    installed = _installed_gpus()
    if not installed:
        return []
    if listed is None:
        return list(installed.values())
    visible = []
    for name in listed.split(","):
        gpu = _find(name.strip(), installed)
        if gpu is None:
            break  # CUDA too ignores all that follows a name that it does not know.
        visible.append(gpu)
    return visible


def _find(name: str, installed: dict[str, Gpu]) -> Gpu | None:
    """Finds the GPU that one entry of CUDA_VISIBLE_DEVICES names."""
    if not name:
        return None
    if name.startswith("MIG-"):
        return Gpu(name)
    for uuid, gpu in installed.items():
        if name == gpu.name or uuid.startswith(name):
            return gpu._replace(name=name)
    return None


def _installed_gpus() -> dict[str, Gpu]:
    """Returns the machine's GPUs by UUID, or none if its driver is missing, fails or hangs."""
    if any(thread.is_alive() for thread in _hung_calls):
        return {}  # Or such threads would pile up, one for each reading.
    installed: dict[str, Gpu] = {}

    def ask() -> None:
        with contextlib.suppress(pynvml.NVMLError):
            installed.update(_ask_driver())

    # A call to the driver has no time limit of its own.
    thread = threading.Thread(target=ask, name="gpus", daemon=True)
    thread.start()
    thread.join(DRIVER_TIMEOUT_SECONDS)
    if thread.is_alive():
        _hung_calls.append(thread)
    return dict(installed)


def _ask_driver() -> dict[str, Gpu]:
    pynvml.nvmlInit()
    try:
        gpus = {}
        for index in range(pynvml.nvmlDeviceGetCount()):
            device = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = pynvml.nvmlDeviceGetUUID(device)
            gpus[uuid] = Gpu(str(index), _busy_percent(device), _used_mib(device))
        return gpus
    finally:
        pynvml.nvmlShutdown()


def _busy_percent(device: Any) -> float | None:
    try:
        return float(pynvml.nvmlDeviceGetUtilizationRates(device).gpu)
    except pynvml.NVMLError:
        return None


def _used_mib(device: Any) -> float | None:
    try:
        # The first version of this call counts the driver's reserve as used.
        memory = pynvml.nvmlDeviceGetMemoryInfo(device, version=pynvml.nvmlMemory_v2)
    except pynvml.NVMLError:
        return None
    return float(math.ceil(memory.used / BYTES_PER_MIB))
