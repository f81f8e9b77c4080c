"""Adds up what all the processes of one sandbox use, which no limit on a single process can."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from rollq.pipeline.system.sandbox.program import MAX_FILES, MB, Limit
from rollq.schemas.sections.sandbox import SandboxConfig

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# A longer gap between two checks is the worker's delay, and says nothing of the program.
LONGEST_GAP_SECONDS = 0.1
# However busy the machine is, a program ends after this many times its limit, and a minute.
WALL_CLOCK_FACTOR = 20


class _Stat(NamedTuple):
    """The figures of a process or a thread. See proc_pid_stat(5)."""

    # Whether it runs, or waits for a core or a disk.
    is_active: bool
    # With that of the children that it has waited for.
    cpu_seconds: float
    memory: int


class Meter:
    """The use of time, memory and files in the sandbox whose first process has this pid."""

    def __init__(self, pid: int, config: SandboxConfig) -> None:
        self._config = config
        # They are opened before the program runs, which then cannot hide them.
        self._proc = os.open(f"/proc/{pid}/root/proc", os.O_PATH)
        self._tmp = os.open(f"/proc/{pid}/root/tmp", os.O_PATH)
        self._started_at = self._checked_at = time.monotonic()
        self._cpu_seconds = 0.0
        self._sleep_seconds = 0.0

    @property
    def seconds(self) -> float:
        """The time that has counted against the limit."""
        return max(self._cpu_seconds, self._sleep_seconds)

    def check(self) -> Limit | None:
        """Measures the sandbox, and returns a limit that it is over."""
        cpu_seconds = 0.0
        memory = 0
        is_active = False
        for process, threads in self._processes():
            cpu_seconds += process.cpu_seconds
            # A process whose first thread has ended shows no memory of its own.
            memory += max((thread.memory for thread in threads), default=0)
            is_active |= any(thread.is_active for thread in threads)

        now = time.monotonic()
        if not is_active:
            self._sleep_seconds += min(now - self._checked_at, LONGEST_GAP_SECONDS)
        self._checked_at = now
        self._cpu_seconds = max(self._cpu_seconds, cpu_seconds)

        timeout = self._config.timeout_seconds
        if self.seconds > timeout or now - self._started_at > WALL_CLOCK_FACTOR * timeout + 60:
            return "time"
        if memory > self._config.memory_mb * MB:
            return "memory"
        return "files" if self._count_files() > MAX_FILES else None

    def close(self) -> None:
        os.close(self._proc)
        os.close(self._tmp)

    def _processes(self) -> Iterator[tuple[_Stat, list[_Stat]]]:
        """Yields each process with its threads. Any of them may end while it is read."""
        for pid in filter(str.isdigit, self._list(".")):
            process = self._stat(pid)
            threads = [self._stat(f"{pid}/task/{id_}") for id_ in self._list(f"{pid}/task")]
            if process:
                yield process, list(filter(None, threads))

    def _list(self, folder: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError), self._open(folder) as fd:
            return os.listdir(fd)  # noqa: PTH208
        return []

    def _stat(self, folder: str) -> _Stat | None:
        try:
            with self._open(f"{folder}/stat") as descriptor:
                line = os.read(descriptor, 4096)
        except (FileNotFoundError, ProcessLookupError):
            return None
        # The fields are counted from the end of its name, which may hold any character.
        fields = line.rpartition(b")")[2].split()
        return _Stat(
            is_active=fields[0] in (b"R", b"D"),
            cpu_seconds=sum(map(int, fields[11:15])) / TICKS_PER_SECOND,
            memory=int(fields[21]) * PAGE_BYTES,
        )

    def _count_files(self) -> int:
        """Counts the files in /tmp. Empty ones take the kernel's memory, and none of its size."""
        usage = os.fstatvfs(self._tmp)
        return usage.f_files - usage.f_ffree

    @contextlib.contextmanager
    def _open(self, path: str) -> Iterator[int]:
        descriptor = os.open(path, os.O_RDONLY, dir_fd=self._proc)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
