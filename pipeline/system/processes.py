"""Starts child processes that do not outlive their parent."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

# -P keeps the user's folder off sys.path, where their files could shadow ours or Python's.
PYTHON = (sys.executable, "-P")
# -I and -S skip Python's settings and the installed packages, which the launcher does not need.
LAUNCHER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("launcher.py")))


def spawn(
    command: Sequence[str], on_parent_death: int = signal.SIGKILL, **options: Any
) -> subprocess.Popen[bytes]:
    """Starts a program as Popen does, with Popen's options, and ties it to the calling thread.

    On Linux the child gets the signal `on_parent_death` when that thread ends, even by SIGKILL.
    """
    if sys.platform != "linux":
        return subprocess.Popen(command, **options)

    read_end, write_end = os.pipe()
    with os.fdopen(read_end, "rb") as errors:
        arguments = [str(os.getpid()), str(int(on_parent_death)), str(write_end)]
        options["pass_fds"] = [*options.get("pass_fds", ()), write_end]
        try:
            process = subprocess.Popen([*LAUNCHER, *arguments, *command], **options)
        finally:
            os.close(write_end)
        process.args = command
        try:
            # This returns nothing, as soon as the launcher has become the program.
            error_number = errors.read()
            if error_number:
                raise OSError(int(error_number), os.strerror(int(error_number)), command[0])
        except BaseException:
            with process:  # Leaving this block closes its pipes.
                kill_tree(process)
            raise
    return process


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
