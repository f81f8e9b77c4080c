"""Runs one response's code in the sandbox, which is given inputs and never what is expected."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path

from rollq.pipeline.rewards.code.finding import Solution
from rollq.pipeline.rewards.code.guest.judge import NO_RESULT
from rollq.pipeline.rewards.code.tests import UnusableTests
from rollq.pipeline.system.sandbox.program import MB, Program, Result
from rollq.pipeline.system.sandbox.sandbox import Sandbox

TIME_LIMIT = "time limit"
# The last line of a traceback.
EXCEPTION = re.compile(r"^([\w.]*(?:Error|Exception))\b.*\n\Z", re.MULTILINE)


class Attempt:
    """The runs of one solution, which together may take so many seconds."""

    def __init__(self, sandbox: Sandbox, solution: Solution, seconds: float) -> None:
        self._sandbox = sandbox
        self._solution = solution
        self._seconds_left = seconds

    def run(self, stdin: str) -> Result:
        """Runs the code as a program."""
        if len(stdin.encode(errors="replace")) > self._sandbox.config.files_mb * MB:
            raise UnusableTests("has an input that is larger than sandbox.files_mb. Raise that.")
        return self._run(Program(self._solution.code, stdin))

    def call(self, calls: Sequence[str]) -> list[str]:
        """Makes the calls in one program, and returns an answer to each, as `guest.caller` has it.

        The code may have written the answers itself, so they may be any text.
        """
        result = self._run(guest_program("caller", self._solution._asdict() | {"calls": calls}))
        # Only a slow call leaves the answers before it standing.
        answers = result.stdout.split("\n")[:-1] if result.limit in (None, "time") else []
        missing = json.dumps({"failure": failure_of(result) or NO_RESULT})
        return [*answers, *[missing] * len(calls)][: len(calls)]

    def _run(self, program: Program) -> Result:
        if self._seconds_left <= 0:
            return Result(stdout="", stderr="", status=1, seconds=0, limit="time")
        result = self._sandbox.run(program, self._seconds_left)
        used = result.seconds
        if result.limit == "time":
            used = max(used, min(self._seconds_left, self._sandbox.config.timeout_seconds))
        self._seconds_left -= used
        return result


def failure_of(result: Result) -> str | None:
    """Says in a few words how a program failed, or returns None if it did not."""
    if result.limit:
        return f"{result.limit} limit"
    if result.status == 0:
        return None
    exception = EXCEPTION.search(result.stderr[-1000:])
    return f"error: {exception[1]}" if exception else f"exit status {result.status}"


def guest_program(module: str, request: object) -> Program:
    """Returns the program that runs a module of `guest`, which reads the request as JSON."""
    files = {f"guest/{name}.py": _guest_source(name) for name in ("__init__", "plain", module)}
    return Program(f"from guest.{module} import main\nmain()", json.dumps(request), files)


@functools.cache
def _guest_source(module: str) -> str:
    return (Path(__file__).parent / "guest" / f"{module}.py").read_text(encoding="utf-8")
