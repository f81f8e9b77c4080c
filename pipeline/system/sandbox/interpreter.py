"""The Python that runs programs on this machine: the worker's own, with its packages."""

import json
import os
import sys
import sysconfig

from rollq.pipeline.system.sandbox.program import RUNNER_SOURCE

# Not a virtual environment's link to it.
EXECUTABLE = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
STANDARD_LIBRARY = os.path.realpath(sysconfig.get_path("stdlib"))
PACKAGES = sorted({os.path.realpath(sysconfig.get_path(name)) for name in ("purelib", "platlib")})
# All that a program finds in its environment, but for its folder.
VARIABLES = {
    "PATH": "/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "TZ": "UTC",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    # Else the threads and the address space that a program needs would grow with the cores.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}


def runner_command(user: int | None = None, processes: int | None = None) -> list[str]:
    """Returns the command that starts the runner, which becomes `user` if one is given."""
    settings = {"user": user, "processes": processes, "packages": PACKAGES}
    # -S skips the .pth files, by which an editable install would lead to the user's own folders.
    return [EXECUTABLE, "-S", "-c", RUNNER_SOURCE, json.dumps(settings)]


def environment_in(folder: str) -> dict[str, str]:
    """Returns the environment of a program that runs in a folder."""
    return VARIABLES | {"HOME": folder, "TMPDIR": folder}
