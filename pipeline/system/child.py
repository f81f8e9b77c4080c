"""Calls methods of an object in a child process, which can be killed. JSON goes both ways."""

import json
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rollq.pipeline.system.memory import is_out_of_memory
from rollq.pipeline.system.processes import PYTHON, kill_tree, spawn
from rollq.schemas.errors import RollqError, describe


class ChildFailure(Exception):
    """One call raised or crashed. Another may still succeed."""


class ChildTimeout(ChildFailure):
    pass


class Child:
    """Runs a module that calls `serve`. An error names its line if that is in `code_folder`."""

    def __init__(self, module: str, code_folder: Path, environment: Mapping[str, str]) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process: subprocess.Popen[bytes] = spawn(
                [*PYTHON, "-m", module, str(theirs.fileno()), str(code_folder)],
                pass_fds=[theirs.fileno()],
                # What it prints must not mix with a command's output, such as a job id.
                stdout=2,
                # The order of a set of strings must not differ from one worker to the next.
                env={**environment, "PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1"},
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, timeout: float | None = None, /, **arguments: Any) -> Any:
        """Raises MemoryError and RollqError as they are, and anything else as a ChildFailure."""
        try:
            self._connection.send_bytes(json.dumps([method, arguments]).encode())
            if not self._connection.poll(timeout):
                self.close()
                raise ChildTimeout(f"no result within its timeout_seconds of {timeout:g}")
            reply = json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            self.close()
            raise ChildFailure(f"its process died (status {self._process.returncode})") from None
        if "error" in reply:
            errors = {"memory": MemoryError, "misuse": RollqError, "raised": ChildFailure}
            raise errors[reply["kind"]](reply["error"])
        return reply["result"]

    def close(self) -> None:
        kill_tree(self._process)
        self._connection.close()


def serve(server: object) -> None:
    """The child's main loop: answers until its parent hangs up."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on.
    descriptor, code_folder = int(sys.argv[1]), sys.argv[2]
    # A grandchild that held it open would hide this process's death from the parent.
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    os.register_at_fork(after_in_child=connection.close)
    try:
        while True:
            method, arguments = json.loads(connection.recv_bytes())
            reply = _answer(getattr(server, method), arguments, code_folder)
            connection.send_bytes(json.dumps(reply).encode())
    except (EOFError, ConnectionError):
        return


def _answer(method: Callable[..., Any], arguments: Mapping[str, Any], code_folder: str) -> Any:
    try:
        return {"result": method(**arguments)}
    except BaseException as error:  # math-verify's time-out and sys.exit are no Exceptions.
        kind = "memory" if is_out_of_memory(error) else "raised"
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename.startswith(code_folder)]
        place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        message = f"{describe(error)[:1000]}{place}".encode(errors="replace").decode()
        return {"error": message, "kind": "misuse" if isinstance(error, RollqError) else kind}
