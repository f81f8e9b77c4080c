"""A program that asks Linux for a signal when its parent dies, and then becomes another program.

`processes.spawn` starts every child through it. The request must come from the child itself, and
Popen's `preexec_fn` can deadlock in a parent with threads. It imports little, to start quickly.

    python -I -S launcher.py PARENT_PID SIGNAL ERROR_DESCRIPTOR PROGRAM [ARGUMENT...]
"""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1


def main() -> None:
    parent_pid, on_parent_death, error_descriptor = map(int, sys.argv[1:4])
    command = sys.argv[4:]

    # Python ignores these two, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)

    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, on_parent_death)
    if os.getppid() != parent_pid:
        # The parent died before the request, so Linux will send nothing.
        signal.raise_signal(on_parent_death)

    # A successful exec closes the descriptor, which tells the parent that the program runs.
    os.set_inheritable(error_descriptor, False)
    try:
        os.execvpe(command[0], command, _environment_as_given())
    except OSError as error:
        os.write(error_descriptor, str(error.errno).encode())
        sys.exit(1)


def _environment_as_given() -> dict[bytes, bytes]:
    """Reads the environment that the parent gave. Python may add LC_CTYPE to `os.environ`."""
    with open("/proc/self/environ", "rb") as file:  # noqa: PTH123
        entries = file.read().split(b"\0")
    environment = {}
    for entry in entries:
        name, _, value = entry.partition(b"=")
        if name:
            environment[name] = value
    return environment


if __name__ == "__main__":
    main()
