"""Runs a function in a fork of a child process, which talks to that child's parent directly.

A fork starts in milliseconds with all that the child has imported, and can hang or die alone.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rollq.pipeline.system.child import Child, ChildDied
from rollq.pipeline.system.launcher import PR_SET_PDEATHSIG
from rollq.pipeline.system.messages import pack, unpack
from rollq.pipeline.system.process_group import lay_tripwire


class Fork:
    """The parent's end of a fork. The child's `method` calls `fork`.

    That method is given the `connection`, and the folder `scratch` for the forks' temporary files.
    """

    def __init__(
        self, child: Child, scratch: Path, method: str, seconds: float, /, **arguments: Any
    ) -> None:
        self._scratch = scratch
        self.connection, fork_end = Pipe()
        with fork_end:
            arguments |= {"connection": fork_end, "scratch": str(scratch)}
            self._pid: int = child.call(method, seconds, **arguments)

    def send(self, message: object) -> None:
        """Sends a message. If the fork has died, the next `receive` says so."""
        with contextlib.suppress(OSError):
            self.connection.send_bytes(pack(message))

    def receive(self) -> Any:
        try:
            return unpack(self.connection.recv_bytes())
        except (EOFError, OSError):
            raise ChildDied("its process died") from None

    def close(self) -> None:
        """Kills the fork and all that it has started, and deletes its temporary files."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)
        self.connection.close()
        shutil.rmtree(self._scratch / str(self._pid), ignore_errors=True)


def fork(connection: Connection, scratch: str, work: Callable[[], None]) -> int:
    """Does the work in a fork that leads a process group, and returns its process id.

    Only the fork keeps the connection, so that its other end tells when the fork has died.
    """
    # Nothing waits for a fork, so the system must reap it.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    parent = os.getpid()
    pid = os.fork()
    if pid:
        connection.close()
        # The fork does this too. Whichever is first, the group is there before it is used.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.setpgid(pid, pid)
        return pid
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.set_inheritable(connection.fileno(), False)
        os.register_at_fork(after_in_child=connection.close)
        if sys.platform == "linux":
            _end_with(parent)
        _use_for_temporary_files(Path(scratch, str(os.getpid())))
        work()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _use_for_temporary_files(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder)


def _end_with(parent: int) -> None:
    """Has Linux kill this process when its parent dies, and its group when it dies itself."""
    tripwire = list(lay_tripwire(os.getpid()))

    def let_go() -> None:
        while tripwire:
            os.close(tripwire.pop())

    os.register_at_fork(after_in_child=let_go)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
