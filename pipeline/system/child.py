"""Calls methods of an object in a child process, which can be killed."""

import contextlib
import os
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any

from rollq.pipeline.system.memory import is_out_of_memory
from rollq.pipeline.system.messages import pack, unpack
from rollq.pipeline.system.output import Output
from rollq.pipeline.system.pickled_code.files import PICKLED_FILE_NAME
from rollq.pipeline.system.process_group import ProcessGroup
from rollq.pipeline.system.processes import PYTHON, spawn
from rollq.schemas.errors import RollqError, ServiceAway, describe, valid_text

NO_RESULT = "no result within its timeout_seconds"


def no_result_within(seconds: float) -> str:
    return f"{NO_RESULT} of {seconds:g}"


class ChildFailure(Exception):
    """A call that raised or crashed in the child. Another may still succeed."""


class ChildTimeout(ChildFailure):
    """A call that took too long, for which the child was killed."""


class ChildDied(ChildFailure):
    """A call during which the child crashed or was killed."""


# What the parent raises for each kind of error that the child replies with.
ERRORS = {"memory": MemoryError, "away": ServiceAway, "misuse": RollqError, "raised": ChildFailure}


class Child:
    """A child process that runs `module`, which must call `serve`. What it starts ends with it.

    An error names its file and line if they are in `code_folder`. What it prints goes to `output`,
    or else straight to standard error.
    """

    def __init__(
        self,
        module: str,
        code_folder: Path,
        environment: Mapping[str, str],
        output: Output | None = None,
    ) -> None:
        self._output = output
        self._connection, child_end = Pipe()
        # What it prints must not mix with a command's output, such as a job id.
        with child_end, output.pipe() if output else contextlib.nullcontext(2) as printed:
            self._process = spawn(
                [*PYTHON, "-m", module, str(child_end.fileno()), str(code_folder)],
                pass_fds=[child_end.fileno()],
                stdout=printed,
                stderr=printed,
                start_new_session=True,
                # The order of a set of strings must not differ from one worker to the next.
                env={**environment, "PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1"},
            )
        self._group = ProcessGroup(self._process)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, timeout: float | None = None, /, **arguments: Any) -> Any:
        """Calls a method in the child, and returns its result. Both ways go JSON and `bytes`.

        An argument may also be a `Connection`, of which the child gets a copy.
        Raises MemoryError for any lack of memory, ServiceAway or RollqError for an error of ours,
        and ChildFailure for anything else.
        """
        lent = [name for name, value in arguments.items() if isinstance(value, Connection)]
        connections = [arguments.pop(name) for name in lent]
        try:
            self._connection.send_bytes(pack([method, arguments, lent]))
            for connection in connections:
                send_handle(self._connection, connection.fileno(), self._process.pid)
            if not self._connection.poll(timeout):
                raise ChildTimeout(no_result_within(timeout or 0))
            reply = unpack(self._connection.recv_bytes())
        except (EOFError, OSError):
            self.close()
            raise ChildDied(f"its process died (status {self._process.returncode})") from None
        except BaseException:
            # The pipe may hold a part of this call, which the next would take for its own.
            self.close()
            raise
        if "error" in reply:
            raise ERRORS[reply["kind"]](reply["error"])
        return reply["result"]

    def interrupt(self) -> None:
        """Kills the child from another thread, whose call then fails with ChildDied."""
        self._process.kill()

    def close(self) -> None:
        self._group.close()
        self._connection.close()
        if self._output:
            self._output.drain()


def serve(server: object) -> None:
    """Runs the child's main loop, which calls methods of `server` until the parent hangs up."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on.
    descriptor = int(sys.argv[1])
    code_folder = sys.argv[2]
    # A grandchild that kept it open would hide this process's death from the parent.
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    os.register_at_fork(after_in_child=connection.close)
    try:
        while True:
            method, arguments, lent = unpack(connection.recv_bytes())
            arguments |= {name: Connection(recv_handle(connection)) for name in lent}
            reply = _answer(getattr(server, method), arguments, code_folder)
            connection.send_bytes(pack(reply))
    except (EOFError, ConnectionError):
        return


def _answer(method: Callable[..., Any], arguments: Mapping[str, Any], code_folder: str) -> Any:
    """Calls a method, and returns the reply for the parent: its result, or its error."""
    try:
        return {"result": method(**arguments)}
    except BaseException as error:  # math-verify's time-out and sys.exit are no Exceptions.
        return {"error": cause_of(error, code_folder), "kind": _kind_of(error)}


def cause_of(error: BaseException, code_folder: str) -> str:
    """Describes an error for the parent, with its file and line if they are in `code_folder`."""
    return valid_text(describe(error)[:1000] + _place_in(code_folder, error))


def _kind_of(error: BaseException) -> str:
    if isinstance(error, ServiceAway):
        return "away"
    if isinstance(error, RollqError):
        return "misuse"
    return "memory" if is_out_of_memory(error) else "raised"


def _place_in(code_folder: str, error: BaseException) -> str:
    """Names the innermost line of the user's code that an error came through, if there is one."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename == PICKLED_FILE_NAME:
            return f" ({frame.name}, line {frame.lineno})"
        if frame.filename.startswith(code_folder):
            return f" ({Path(frame.filename).name}, line {frame.lineno})"
    return ""
