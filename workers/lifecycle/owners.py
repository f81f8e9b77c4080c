"""Tells whether the `rollq run` that a job belongs to is still there."""

import socket

import psutil

from rollq.workers.plan.state import Owner

RUN_KILLED = "The `rollq run` that it belonged to was killed"
# A process's start time moves a little when the clock is set.
START_TIME_TOLERANCE_SECONDS = 60


def this_process() -> Owner:
    """Describes this process as the owner of a job."""
    process = psutil.Process()
    return Owner(host=socket.gethostname(), pid=process.pid, created=process.create_time())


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
