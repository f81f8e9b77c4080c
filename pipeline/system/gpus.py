"""Lists the GPUs that this process may use. It asks the driver, so it needs no torch or CUDA."""

import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import pynvml

from rollq.pipeline.system.memory import cuda_in_use

Answer = TypeVar("Answer")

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
    # All that processes can have, which is without that reserve too.
    total_bytes: int | None = None


class Driver(NamedTuple):
    """NVIDIA's driver. All is None on a machine that has none."""

    version: str | None = None
    # The newest CUDA that it runs, such as "12.4".
    cuda_version: str | None = None
    # Why a driver that is installed does not answer, and the fix.
    problem: str | None = None


def visible_gpus() -> list[Gpu]:
    """Returns the GPUs that CUDA_VISIBLE_DEVICES lets this process see, in that order."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if _are_hidden():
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


def find_driver() -> Driver:
    """Describes the driver, unless CUDA_VISIBLE_DEVICES hides all GPUs."""
    if _are_hidden():
        return Driver()
    try:
        # A driver that has lost a GPU still tells its version, and fails only to list them.
        _ask_driver(_read_gpus)
        return _ask_driver(_read_versions)
    except pynvml.NVMLError_LibraryNotFound:
        return Driver()
    except (pynvml.NVMLError, TimeoutError) as error:
        fix = "Restart the machine, and see that `nvidia-smi` works."
        return Driver(problem=f"NVIDIA's driver is installed, but fails: {error}. {fix}")


def cuda_failure() -> str | None:
    """Returns why this process can no longer use its GPU, or None if it can or has used none.

    After an illegal address or an uncorrectable ECC error every CUDA call of a process fails.
    """
    cuda = cuda_in_use()
    if cuda:
        try:
            cuda.synchronize()
        except RuntimeError as error:
            return str(error).strip().partition("\n")[0].rstrip(".") + "."
    return None


def _are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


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
    try:
        return _ask_driver(_read_gpus)
    except (pynvml.NVMLError, TimeoutError):
        return {}


def _ask_driver(read: Callable[[], Answer]) -> Answer:
    """Returns what `read` gets from the driver. Raises NVMLError, or TimeoutError if it hangs."""
    if any(thread.is_alive() for thread in _hung_calls):
        # Or such threads would pile up, one for each reading.
        raise TimeoutError("it does not answer")
    answer: Future[Answer] = Future()

    def ask() -> None:
        try:
            pynvml.nvmlInit()
            try:
                answer.set_result(read())
            finally:
                pynvml.nvmlShutdown()
        except Exception as error:
            if not answer.done():
                answer.set_exception(error)

    # A call to the driver has no time limit of its own.
    thread = threading.Thread(target=ask, name="gpus", daemon=True)
    thread.start()
    thread.join(DRIVER_TIMEOUT_SECONDS)
    if thread.is_alive():
        _hung_calls.append(thread)
        raise TimeoutError("it does not answer")
    return answer.result()


def _read_versions() -> Driver:
    # CUDA 12.4 is 12040.
    major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
    return Driver(pynvml.nvmlSystemGetDriverVersion(), f"{major}.{rest // 10}")


def _read_gpus() -> dict[str, Gpu]:
    gpus = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        device = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = pynvml.nvmlDeviceGetUUID(device)
        gpus[uuid] = Gpu(str(index), _busy_percent(device), *_memory(device))
    return gpus


def _busy_percent(device: Any) -> float | None:
    try:
        return float(pynvml.nvmlDeviceGetUtilizationRates(device).gpu)
    except pynvml.NVMLError:
        return None


def _memory(device: Any) -> tuple[float | None, int | None]:
    """Returns the MiB in use and the bytes in all."""
    try:
        # The first version of this call counts the driver's reserve as used.
        memory = pynvml.nvmlDeviceGetMemoryInfo(device, version=pynvml.nvmlMemory_v2)
    except pynvml.NVMLError:
        return None, None
    return float(math.ceil(memory.used / BYTES_PER_MIB)), memory.total - memory.reserved
