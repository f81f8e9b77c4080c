"""Ends a child's process group, and so all that the child started, with the child or its parent."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys

from rollq.pipeline.system.processes import kill_tree


class ProcessGroup:
    """The process group of a child that was spawned with `start_new_session`.

    It is killed when this is closed, and on Linux also when this process dies.
    """

    def __init__(self, leader: subprocess.Popen[bytes]) -> None:
        self.leader = leader
        self._is_closed = False
        self._tripwire = lay_tripwire(leader.pid) if sys.platform == "linux" else ()

    def close(self) -> None:
        """Kills the child and its group, and any descendant that has left the group."""
        if self._is_closed:
            return  # Another group may have its number by now.
        kill_tree(self.leader)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.leader.pid, signal.SIGKILL)
        self._is_closed = True
        for end in self._tripwire:
            os.close(end)


def lay_tripwire(group: int) -> tuple[int, ...]:
    """Opens a pipe on whose closing Linux kills a process group, and returns its two ends.

    A process that gets SIGKILL runs no more code, but its files are closed. Whichever end goes
    first, the other becomes ready, and O_ASYNC signals that to the end's owner. See fcntl(2).
    """
    ends = os.pipe()
    for end in ends:
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        # A forked child may have been reaped already.
        with contextlib.suppress(ProcessLookupError):
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return ends
