"""Runs programs in the type of sandbox that a job names."""

import os
from collections.abc import Callable

from rollq.pipeline.system.cgroups import host_memory
from rollq.pipeline.system.sandbox.bubblewrap import run_in_bubblewrap
from rollq.pipeline.system.sandbox.errors import SandboxFailure
from rollq.pipeline.system.sandbox.program import MB, Program, Result
from rollq.pipeline.system.sandbox.slots import Slots
from rollq.pipeline.system.sandbox.unsandboxed import run_unsandboxed
from rollq.schemas.sections.sandbox import SandboxConfig

SERVER_CONCURRENCY = 16


class Sandbox:
    """A job's sandbox. Its threads and forks together run at most `concurrency` programs."""

    def __init__(self, config: SandboxConfig) -> None:
        self.config = config
        self.concurrency = concurrency_of(config)
        self._slots = Slots(self.concurrency)
        self._run = _way_to_run(config)

    def run(self, program: Program, seconds: float | None = None) -> Result:
        """Runs a program afresh, within the time limit or so many seconds, whichever is less.

        If the sandbox itself fails, it raises SandboxFailure, or ServiceAway for a server.
        """
        config = self.config
        if seconds is not None and seconds < config.timeout_seconds:
            config = config.model_copy(update={"timeout_seconds": seconds})
        with self._slots.one():
            try:
                return self._run(program, config)
            except OSError as error:
                raise SandboxFailure(f"the sandbox failed: {error}") from None


def concurrency_of(config: SandboxConfig) -> int:
    """Returns how many programs run at once on this machine."""
    if config.concurrency:
        return config.concurrency
    if config.type == "sandbox_fusion":
        return SERVER_CONCURRENCY
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    fit_in_memory = host_memory().total // 2 // ((config.memory_mb + config.files_mb) * MB)
    return max(1, min(cores or 1, fit_in_memory))


def _way_to_run(config: SandboxConfig) -> Callable[[Program, SandboxConfig], Result]:
    if config.type == "sandbox_fusion":
        from rollq.pipeline.system.sandbox.fusion import run_on_server  # httpx is slow to import.

        return run_on_server
    return run_unsandboxed if config.type == "none" else run_in_bubblewrap
