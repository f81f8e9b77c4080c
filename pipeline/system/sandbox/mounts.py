"""Lists the files that a program sees under bubblewrap. It can write only in /tmp."""

import functools
import sys
from pathlib import Path

from rollq.pipeline.system.sandbox.interpreter import EXECUTABLE, PACKAGES, STANDARD_LIBRARY

WRITABLE = "/tmp"
# Where a program starts. /tmp itself may show a Python that is installed below it.
FOLDER = "/tmp/program"
# Not all of /usr, where images often keep an application and its data.
SYSTEM = ("/usr/bin", "/usr/lib", "/usr/lib64", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")
# /dev/zero is left out, as mapping it gives memory that no limit counts.
DEVICES = ("/dev/null", "/dev/random", "/dev/urandom")
LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/shm": WRITABLE,
}


def mount_options(files_bytes: int) -> list[str]:
    """Returns bubblewrap's options for the whole file system, with so much room in /tmp."""
    # It comes first, as Python may be installed below /tmp.
    writable = ["--perms", "1777", "--size", str(files_bytes), "--tmpfs", WRITABLE]
    writable += ["--perms", "0777", "--dir", FOLDER]
    return [*writable, *_read_only(), "--proc", "/proc", "--remount-ro", "/", "--chdir", FOLDER]


@functools.cache
def _read_only() -> list[str]:
    # With the shared libraries that a Python from conda or pyenv brings.
    libraries = [str(Path(sys.base_prefix, "lib")), str(Path(STANDARD_LIBRARY).parent)]
    options: list[str] = []
    shown: list[Path] = []
    for path in map(Path, [*SYSTEM, *libraries, *PACKAGES, EXECUTABLE, *DEVICES]):
        if not path.exists() or any(map(path.is_relative_to, shown)):
            continue
        shown.append(path)
        # Bubblewrap would make these for their owner alone, who may not be the program's user.
        for parent in reversed(path.parents[:-1]):
            options += ["--dir", str(parent)]
        options += ["--dev-bind" if str(path) in DEVICES else "--ro-bind", str(path), str(path)]
    for link, target in LINKS.items():
        options += ["--symlink", target, link]
    return options
