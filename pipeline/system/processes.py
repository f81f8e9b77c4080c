"""Starts child processes that do not outlive their parent."""

import contextlib
import ctypes
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import psutil

PR_SET_PDEATHSIG = 1

# -P keeps the user's folder off sys.path, where their files could shadow ours or Python's.
PYTHON = (sys.executable, "-P")


def spawn(
    command: Sequence[str], on_parent_death: int = signal.SIGKILL, **options: Any
) -> subprocess.Popen[bytes]:
    """On Linux the child gets the signal when the calling thread ends, even by SIGKILL."""
    if sys.platform == "linux":
        prctl = ctypes.CDLL(None).prctl
        options["preexec_fn"] = lambda: prctl(PR_SET_PDEATHSIG, int(on_parent_death))
    return subprocess.Popen(command, **options)


def kill_tree(process: subprocess.Popen[bytes]) -> None:
    """Kills a child and all that it started."""
    descendants: list[psutil.Process] = []
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    process.wait()
