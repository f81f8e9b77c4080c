"""Keeps forks from sharing the files and connections that code opened when it was imported."""

import contextlib
import fcntl
import os
import socket
import stat
import sys
import threading
from pathlib import Path
from typing import NamedTuple

DESCRIPTORS = Path("/dev/fd")


class Open(NamedTuple):
    """What this process has at one moment."""

    # The mode of each open file, by its descriptor.
    modes: dict[int, int]
    threads: list[threading.Thread]


def open_now() -> Open:
    modes = {}
    for descriptor in [int(entry.name) for entry in DESCRIPTORS.iterdir()]:
        with contextlib.suppress(OSError):  # The listing's own is closed by now.
            modes[descriptor] = os.fstat(descriptor).st_mode
    return Open(modes, threading.enumerate())


class LeftOpen:
    """What this process has opened or started since the moment `before`."""

    def __init__(self, before: Open) -> None:
        now = open_now()
        modes = {one: mode for one, mode in now.modes.items() if one not in before.modes}
        self._files = [one for one, mode in modes.items() if stat.S_ISREG(mode) and _is_read(one)]
        self._connections = [
            one for one, mode in modes.items() if stat.S_ISSOCK(mode) and _is_stream(one)
        ]
        # What no fork can use, in words.
        self.unusable = [
            f"the thread {one.name}" for one in now.threads if one not in before.threads
        ]
        if self._connections:
            self.unusable.append("a connection")
        if any(map(stat.S_ISFIFO, modes.values())):
            self.unusable.append("a pipe")

    def detach(self) -> None:
        """Gives a fork its own place in each file, and hangs up its end of each connection.

        Else forks would read each other's records and replies. A pool of connections opens another.
        """
        if sys.platform == "linux":
            for descriptor in self._files:
                _open_again(descriptor)
        for descriptor in self._connections:
            hung_up, other_end = socket.socketpair()
            with hung_up, other_end:
                os.dup2(hung_up.fileno(), descriptor, inheritable=False)


def _is_read(descriptor: int) -> bool:
    """Tells whether a file may be read. Those that write a log must go on sharing its end."""
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY


def _is_stream(descriptor: int) -> bool:
    with socket.socket(fileno=os.dup(descriptor)) as copy:
        return copy.type == socket.SOCK_STREAM


def _open_again(descriptor: int) -> None:
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
    own = os.open(DESCRIPTORS / str(descriptor), flags)
    os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(own, descriptor, inheritable=False)
    os.close(own)
