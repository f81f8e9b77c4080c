"""The first code to run in a sandbox, which takes on the limits and then becomes the program.

It is sent as text, and may run on a server's older Python, so it needs only the standard library.
Its one optional argument is JSON: `user` to become, `processes` to allow, and `packages` to find.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import random
import resource
import signal
import site
import sys
import types

# Whatever fails before this is printed is the sandbox's fault, and whatever after, the program's.
READY = "[ready]\n"
SCRIPT = "main.py"
MAX_OPEN_FILES = 256
STACK_BYTES = 2**26
# The signal that ends a program when its CPU time is up, and the status that this gives.
OUT_OF_TIME = signal.SIGPROF
OUT_OF_TIME_STATUS = 128 + OUT_OF_TIME


def main() -> None:
    settings = json.loads(sys.argv[1]) if len(sys.argv) > 1 else {}
    os.closerange(3, MAX_OPEN_FILES)
    _give_up_rights(settings.get("user"), settings.get("processes"))
    os.write(1, READY.encode())

    request = json.loads(sys.stdin.buffer.readline())
    _set_limits(request["seconds"], request["memory"], request["file_size"])
    for name, text in {**request["files"], SCRIPT: request["code"]}.items():
        _write(name, text)
    _set_stdin(request.pop("stdin"))
    sys.argv = [SCRIPT]
    sys.path[:] = ["", *filter(None, sys.path), *settings.get("packages", [])]
    site.setquit()
    random.seed(0)
    # Programs for contests print huge numbers, and the time limit bounds what that costs.
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)
    _run(request["code"], request["shows_last_value"])


def _give_up_rights(user: int | None, processes: int | None) -> None:
    # If the machine runs out of memory, Linux then kills the program and not the worker.
    with contextlib.suppress(OSError):
        _write("/proc/self/oom_score_adj", "1000", make_folder=False)
    if user is not None:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    if processes is not None:
        _limit(resource.RLIMIT_NPROC, processes)


def _set_limits(seconds: float, memory: int, file_size: int) -> None:
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_NOFILE, MAX_OPEN_FILES)
    _limit(resource.RLIMIT_FSIZE, file_size)
    if sys.platform == "linux":
        _limit(resource.RLIMIT_AS, memory)
        _limit(resource.RLIMIT_STACK, STACK_BYTES)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    # For a program that turns the timer off.
    _limit(resource.RLIMIT_CPU, math.ceil(seconds) + 2)


def _limit(kind: int, most: int) -> None:
    """Sets a limit that the program cannot raise. A lower one that is already set stays."""
    _, hard = resource.getrlimit(kind)
    if hard != resource.RLIM_INFINITY:
        most = min(most, hard)
    resource.setrlimit(kind, (most, most))


def _write(name: str, text: str, make_folder: bool = True) -> None:
    # Not with pathlib, whose import would slow every program's start.
    if make_folder:
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)  # noqa: PTH103, PTH120
    with open(name, "w", encoding="utf-8", errors="replace") as file:  # noqa: PTH123
        file.write(text)


def _set_stdin(text: str) -> None:
    """Makes standard input a file with this text, as programs for contests often ask its size."""
    name = f".stdin-{os.getpid()}"
    _write(name, text)
    descriptor = os.open(name, os.O_RDONLY)
    os.unlink(name)  # noqa: PTH108
    os.dup2(descriptor, 0)
    os.close(descriptor)
    sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115


def _run(code: str, shows_last_value: bool) -> None:
    module = types.ModuleType("__main__")
    module.__file__ = SCRIPT
    sys.modules["runner"] = sys.modules["__main__"]
    sys.modules["__main__"] = module
    try:
        for part in _compile(code, shows_last_value):
            exec(part, vars(module))
    except SystemExit:
        raise
    except BaseException as error:
        _print_traceback(error)
        sys.exit(1)


def _compile(code: str, shows_last_value: bool) -> list[types.CodeType]:
    if not shows_last_value:
        return [compile(code, SCRIPT, "exec", dont_inherit=True)]
    import ast

    tree = ast.parse(code, SCRIPT)
    last = [tree.body.pop()] if tree.body and isinstance(tree.body[-1], ast.Expr) else []
    return [
        compile(tree, SCRIPT, "exec", dont_inherit=True),
        compile(ast.Interactive(last), SCRIPT, "single", dont_inherit=True),
    ]


def _print_traceback(error: BaseException) -> None:
    """Prints a traceback with the program's own frames alone. Others have this machine's paths."""
    import traceback

    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link is not None:
        link.stack[:] = [frame for frame in link.stack if frame.filename == SCRIPT]
        link = link.__cause__ or link.__context__
    print("".join(report.format()), end="", file=sys.stderr)


if __name__ == "__main__":
    main()
