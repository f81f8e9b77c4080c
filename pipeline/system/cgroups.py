"""Reads how much host memory this process may use, within the limits of its cgroups.

In a container or a Slurm job, the machine's own figures can be many times too large.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

OWN_CGROUPS = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


class HostMemory(NamedTuple):
    """An amount of memory in bytes, and how much of it can still be had."""

    total: int
    available: int

    @property
    def percent(self) -> float:
        """The share that is in use, from 0 to 100."""
        return 100 * (1 - self.available / self.total)


class _Layout(NamedTuple):
    """Where one version of cgroups keeps its figures on memory."""

    folder: str
    limit: str
    usage: str
    # The lines of memory.stat for cached files. They count as used, but give way when need be.
    cache: tuple[str, str]


VERSION_1 = _Layout(
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
VERSION_2 = _Layout("", "memory.max", "memory.current", ("active_file", "inactive_file"))


def host_memory() -> HostMemory:
    """Returns the tightest figures among the machine's and those of each cgroup around us."""
    machine = psutil.virtual_memory()
    bounds = [HostMemory(machine.total, machine.available)]
    for folder, layout in _enclosing_cgroups():
        # One that sets no limit lacks the files, or says "max".
        with contextlib.suppress(OSError, ValueError):
            bounds.append(_read(folder, layout))
    total = min(bound.total for bound in bounds)
    return HostMemory(total, min(bound.available for bound in bounds))


def _enclosing_cgroups() -> Iterator[tuple[Path, _Layout]]:
    """Yields the folder of this process's cgroup, and each above it.

    A container may be told the host's path, and have its own cgroup mounted as the top one.
    """
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        layout = VERSION_1 if controllers else VERSION_2
        own = Path(path.lstrip("/"))
        for cgroup in (own, *own.parents):
            yield MOUNT / layout.folder / cgroup, layout


def _read(folder: Path, layout: _Layout) -> HostMemory:
    limit = int((folder / layout.limit).read_text())
    usage = int((folder / layout.usage).read_text())
    counters = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    cached = sum(int(counters.get(name, 0)) for name in layout.cache)
    return HostMemory(limit, max(0, min(limit, limit - usage + cached)))
