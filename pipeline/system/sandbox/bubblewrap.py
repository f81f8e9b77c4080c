"""Runs a program under bubblewrap, in namespaces of its own."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import psutil

from rollq.pipeline.system.sandbox.errors import SandboxFailure
from rollq.pipeline.system.sandbox.exchange import Exchange
from rollq.pipeline.system.sandbox.interpreter import environment_in, runner_command
from rollq.pipeline.system.sandbox.meter import Meter
from rollq.pipeline.system.sandbox.mounts import FOLDER, mount_options
from rollq.pipeline.system.sandbox.program import MB, Program, Result, request_for
from rollq.pipeline.system.sandbox.seccomp import system_call_filter
from rollq.schemas.sections.sandbox import SandboxConfig

NOBODY = 65534
ISOLATION = (
    *("--unshare-all", "--unshare-user", "--hostname", "sandbox"),
    *("--die-with-parent", "--new-session", "--cap-drop", "ALL"),
)
# What the runner needs to become nobody. It loses both in doing so.
TO_LEAVE_ROOT = ("--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID")


def find_bwrap() -> str | None:
    """Returns the path of bubblewrap's program, if it is installed."""
    # `make install` puts one beside Python if the system's is missing or too old.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return shutil.which("bwrap", path=path)


def run_in_bubblewrap(program: Program, config: SandboxConfig) -> Result:
    """Runs a program in a fresh sandbox, of which nothing is left afterwards."""
    with _sandbox(config) as (exchange, meter):
        limit = exchange.run(request_for(program, config), meter.check)
        if limit is None and exchange.was_killed:
            # A program cannot signal bubblewrap, which reports its death as a status.
            raise SandboxFailure("bubblewrap was killed")
        return exchange.result(limit, meter.seconds)


@contextlib.contextmanager
def _sandbox(config: SandboxConfig) -> Iterator[tuple[Exchange, Meter]]:
    """Starts a sandbox whose runner waits for its program, and at the end kills all in it."""
    with contextlib.ExitStack() as stack:
        info, info_end = _pipe(stack)
        go_end, go = _pipe(stack)
        filter_end, filter_ = _pipe(stack)
        with filter_:
            filter_.write(system_call_filter())
        leaves_root = _can_leave_root()
        ends = {"--info-fd": info_end, "--seccomp": filter_end}
        if leaves_root:
            ends["--userns-block-fd"] = go_end
        process = stack.enter_context(_start(config, ends, leaves_root))
        stack.callback(process.kill)
        info_end.close()

        exchange = Exchange(process, config.output_mb)
        pid = _first_pid(info)
        if pid:
            stack.callback(_kill, _process_if_alive(pid))
        if pid and leaves_root:
            _let_nobody_in(pid, process)
            go.write(b"\n")
        exchange.wait_until_ready()
        assert pid
        yield exchange, stack.enter_context(contextlib.closing(Meter(pid, config)))


def _start(
    config: SandboxConfig, ends: dict[str, BinaryIO], leaves_root: bool
) -> subprocess.Popen[bytes]:
    """Starts bubblewrap, with the end of a pipe for each option in `ends`."""
    bwrap = find_bwrap()
    if bwrap is None:
        raise SandboxFailure("bubblewrap is not installed")
    command = [bwrap, *ISOLATION, *mount_options(config.files_mb * MB)]
    for option, end in ends.items():
        command += [option, str(end.fileno())]
    if leaves_root:
        command += [*TO_LEAVE_ROOT, *runner_command(NOBODY, config.max_processes)]
    else:
        # Bubblewrap's own process in the sandbox has the same user, and so counts.
        command += runner_command(None, config.max_processes + 1)
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        pass_fds=[end.fileno() for end in ends.values()],
        env=environment_in(FOLDER),
        # Else Ctrl-C would end the program, which would pass for its own failure.
        start_new_session=True,
    )


def _pipe(stack: contextlib.ExitStack) -> tuple[BinaryIO, BinaryIO]:
    read_end, write_end = os.pipe()
    reader = stack.enter_context(os.fdopen(read_end, "rb", buffering=0))
    return reader, stack.enter_context(os.fdopen(write_end, "wb", buffering=0))


def _first_pid(info: BinaryIO) -> int | None:
    """Reads the pid of the sandbox's first process, or None if bubblewrap did not get that far."""
    text = b""
    while not text.rstrip().endswith(b"}"):
        chunk = info.read(4096)
        if not chunk:
            return None
        text += chunk
    return int(json.loads(text)["child-pid"])


def _can_leave_root() -> bool:
    """Tells whether we are root and there is a `nobody`, which a user namespace may lack."""
    if os.getuid() != 0 or sys.platform != "linux":
        return False
    ranges = [line.split() for line in Path("/proc/self/uid_map").read_text().splitlines()]
    return any(int(first) <= NOBODY < int(first) + int(count) for first, _, count in ranges)


def _let_nobody_in(pid: int, process: subprocess.Popen[bytes]) -> None:
    """Gives a sandbox the user `nobody` beside root, who sets it up.

    Linux does not limit the processes of root, and root owns the devices that the sandbox shares.
    """
    for name in ("uid_map", "gid_map"):
        Path(f"/proc/{pid}/{name}").write_text(f"0 0 1\n{NOBODY} {NOBODY} 1\n")
    # A program may open its output anew, as /dev/stdout.
    for pipe in filter(None, (process.stdout, process.stderr)):
        os.fchmod(pipe.fileno(), 0o666)


def _process_if_alive(pid: int) -> psutil.Process | None:
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid)
    return None


def _kill(first: psutil.Process | None) -> None:
    """Kills a sandbox's first process, with which Linux kills all the others."""
    if first:
        with contextlib.suppress(psutil.NoSuchProcess):
            first.kill()
