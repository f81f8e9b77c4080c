"""Decides who has the GPU: vLLM, the models of this process, or both."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.system.memory import release_memory

# Imported when first used, so that a reward worker never loads torch.
if TYPE_CHECKING:
    import torch

    from rollq.pipeline.models.footprint.needs import Needs

Side = Literal["vllm", "models"]


class Turns:
    """One job's use of the device. Its two sides stay there together if both are estimated to fit.

    Else, and once memory has run out with both there, one waits in host memory for the other.
    """

    def __init__(
        self,
        inputs: Inputs,
        sleep_vllm: Callable[[], None],
        move_models: Callable[["torch.device"], None],
    ) -> None:
        self._inputs = inputs
        self._sleep_vllm = sleep_vllm
        self._move_models = move_models
        self._present: set[Side] = set()
        self._last: Side | None = None
        self._has_run_out = False

    @functools.cached_property
    def needs(self) -> "Needs | None":
        """What the job needs of this process's GPU, or None without one."""
        from rollq.pipeline.models import devices
        from rollq.pipeline.models.footprint.needs import Needs
        from rollq.pipeline.models.footprint.sizes import measure_job

        gpu_bytes = devices.gpu_bytes(devices.find_device())
        return Needs(self._inputs, measure_job(self._inputs), gpu_bytes) if gpu_bytes else None

    def take(self, side: Side, *, trains: bool) -> None:
        """Gives a side the device, in a process that `trains` or only scores."""
        other: Side = "models" if side == "vllm" else "vllm"
        if other in self._present and not self._both_fit(trains=trains):
            self._send_away(other)
        elif side == "vllm" and self._last == "models":
            # torch keeps what it has freed, and vLLM is another process.
            release_memory()
        if side == "models" and side not in self._present:
            from rollq.pipeline.models.devices import find_device

            self._move_models(find_device())
        self._present.add(side)
        self._last = side

    def make_room(self) -> bool:
        """Sends vLLM away after the models ran out of memory, and returns whether it was there."""
        if "vllm" not in self._present:
            return False
        self._has_run_out = True
        self._send_away("vllm")
        return True

    def leave(self) -> None:
        """Frees the device for another job."""
        for side in sorted(self._present):
            self._send_away(side)

    def _both_fit(self, *, trains: bool) -> bool:
        if self._has_run_out or self.needs is None:
            return False
        return self.needs.fits_beside_vllm(trains=trains)

    def _send_away(self, side: Side) -> None:
        import torch

        if side == "vllm":
            self._sleep_vllm()
        else:
            self._move_models(torch.device("cpu"))
            if torch.cuda.is_initialized():
                release_memory()
        self._present.remove(side)
