"""Finds out whether bubblewrap works on this machine, and says how to make it work."""

import sys

from rollq.pipeline.system.sandbox.bubblewrap import find_bwrap, run_in_bubblewrap
from rollq.pipeline.system.sandbox.errors import SandboxFailure
from rollq.pipeline.system.sandbox.program import Program
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job, Stage
from rollq.schemas.sections.sandbox import SandboxConfig

# What a worker offers if bubblewrap works there, and what a job's stage requires.
SANDBOX = "sandbox"
INSTALL = "Run `make install`, or install bubblewrap 0.7 or newer"
ALTERNATIVES = (
    "A job may also set sandbox.type to sandbox_fusion, with sandbox.url, or to none, which runs "
    "the model's code with the worker's rights."
)
PROBE = """
import os
try:
    os.fork()
except BlockingIOError:
    print("held")
"""


def bubblewrap_problem() -> str | None:
    """Runs a program under bubblewrap, and returns what went wrong with the fix, if anything."""
    if sys.platform != "linux":
        return "bubblewrap needs Linux."
    if find_bwrap() is None:
        return f"bubblewrap is not installed. {INSTALL}."
    try:
        result = run_in_bubblewrap(Program(PROBE), SandboxConfig(max_processes=1))
    except (SandboxFailure, OSError) as error:
        cause = str(error).rstrip(".")
        if "Unknown option" in cause:
            return f"bubblewrap is too old ({cause}). {INSTALL}."
        return (
            f"bubblewrap does not work ({cause}). Let this user make namespaces and mount /proc "
            "in them, as docs/sandbox.md describes."
        )
    if result.status:
        cause = result.stderr.strip().rpartition("\n")[2] or f"status {result.status}"
        return f"Python does not work under bubblewrap ({cause}). See docs/sandbox.md."
    if result.stdout != "held\n":
        return "bubblewrap cannot limit processes here. Run rollq as a user other than root."
    return None


def bubblewrap_stages(job: Job) -> dict[Stage, str]:
    """Returns the stages that need bubblewrap on their workers, each with the key that asks."""
    return job.sandbox_stages if job.sandbox.type == "bubblewrap" else {}


def check_sandbox(job: Job) -> None:
    """Refuses a job that is to run on this machine, if it needs bubblewrap and that fails here."""
    keys = list(bubblewrap_stages(job).values())
    problem = bubblewrap_problem() if keys else None
    if problem:
        raise InputError(f"{keys[0]}: it runs the model's code, but {problem} {ALTERNATIVES}")
