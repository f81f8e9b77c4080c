"""Tells whose a job is, and whether the `rollq run` that it belongs to is still there."""

import os
import socket

import psutil

from rollq.schemas.errors import printable, valid_text
from rollq.workers.plan.state import Owner

RUN_KILLED = "The `rollq run` that it belonged to was killed"
# A process's start time moves a little when the clock is set.
START_TIME_TOLERANCE_SECONDS = 60
MAX_USER_LENGTH = 64


def this_process() -> Owner:
    """Describes this process as the owner of a job."""
    process = psutil.Process()
    return Owner(host=socket.gethostname(), pid=process.pid, created=process.create_time())


def this_user() -> str:
    """Names the person who runs this process, who becomes the owner of the jobs that it submits.

    The login name comes last, as it may be a shared account's or a container's root.
    """
    names = [
        os.environ.get("ROLLQ_USER", ""),
        os.environ.get("JUPYTERHUB_USER", ""),
        os.environ.get("SUDO_USER", ""),
    ]
    name = next(filter(str.strip, names), None) or psutil.Process().username()
    return printable(valid_text(" ".join(name.split())))[:MAX_USER_LENGTH]


def is_here(owner: Owner) -> bool:
    """Says whether the owner is a process of this machine."""
    return owner.host == socket.gethostname()


def is_gone(owner: Owner) -> bool:
    """Says whether the owner is known to have ended, as it can be only on its own machine."""
    if not is_here(owner):
        return False
    try:
        process = psutil.Process(owner.pid)
        # A process id is used again, so the start time must match too.
        is_another = abs(process.create_time() - owner.created) > START_TIME_TOLERANCE_SECONDS
        return is_another or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
