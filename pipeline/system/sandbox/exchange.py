"""Talks to a runner on this machine: sends it the program, and collects what that prints."""

import contextlib
import os
import selectors
import subprocess
import time
from collections.abc import Callable

from rollq.pipeline.system.sandbox.errors import SandboxFailure
from rollq.pipeline.system.sandbox.program import MB, Limit, Result, shell_status
from rollq.pipeline.system.sandbox.runner import OUT_OF_TIME_STATUS, READY

START_SECONDS = 120
CHECK_EVERY_SECONDS = 0.025
CHUNK_BYTES = 2**16


class Exchange:
    """The three pipes to a runner's process."""

    def __init__(self, process: subprocess.Popen[bytes], output_mb: int) -> None:
        assert process.stdin
        assert process.stdout
        assert process.stderr
        self._process = process
        self._stdin = process.stdin
        self._most_output = output_mb * MB
        self._unsent = memoryview(b"")
        self._stdout = bytearray()
        self._stderr = bytearray()
        self._pipes = selectors.PollSelector()
        self._pipes.register(process.stdout, selectors.EVENT_READ, self._stdout)
        self._pipes.register(process.stderr, selectors.EVENT_READ, self._stderr)

    def wait_until_ready(self) -> None:
        """Waits for the runner to start, or raises SandboxFailure with what it said instead."""
        deadline = time.monotonic() + START_SECONDS
        while self._stdout != READY.encode():
            if not self._pipes.get_map():
                said = self._stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise SandboxFailure(f"the sandbox did not start: {said or 'it was killed'}")
            if time.monotonic() > deadline:
                raise SandboxFailure(f"the sandbox did not start within {START_SECONDS} s")
            self._transfer(CHECK_EVERY_SECONDS)
        self._stdout.clear()
        self._stderr.clear()

    def run(self, request: str, check: Callable[[], Limit | None]) -> Limit | None:
        """Sends the request, and reads until the program ends or `check` names a limit."""
        self._unsent = memoryview(request.encode())
        os.set_blocking(self._stdin.fileno(), False)
        self._pipes.register(self._stdin, selectors.EVENT_WRITE)
        checked_at = time.monotonic()
        while self._process.poll() is None:
            self._transfer(CHECK_EVERY_SECONDS)
            if self._has_too_much_output:
                return "output"
            if time.monotonic() - checked_at >= CHECK_EVERY_SECONDS:
                checked_at = time.monotonic()
                limit = check()
                if limit:
                    return limit
        return None

    def result(self, limit: Limit | None, seconds: float) -> Result:
        """Kills the process if it still runs, and returns the program's result."""
        self._process.kill()
        while not self._has_too_much_output and self._transfer(0):
            pass
        status = shell_status(self._process.wait())
        if self._has_too_much_output:
            limit = "output"
        elif status == OUT_OF_TIME_STATUS:
            limit = "time"
        stdout = self._stdout.decode(errors="replace")
        return Result(stdout, self._stderr.decode(errors="replace"), status, seconds, limit)

    @property
    def was_killed(self) -> bool:
        """Whether a signal has ended the process."""
        return (self._process.returncode or 0) < 0

    @property
    def _has_too_much_output(self) -> bool:
        return len(self._stdout) + len(self._stderr) > self._most_output

    def _transfer(self, seconds: float) -> bool:
        """Waits up to so long for the pipes, and returns whether any was ready."""
        if not self._pipes.get_map():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
            return False
        ready = self._pipes.select(seconds)
        for pipe, _ in ready:
            if pipe.fileobj is self._stdin:
                self._send_some()
                continue
            chunk = os.read(pipe.fd, CHUNK_BYTES)
            pipe.data.extend(chunk)
            if not chunk:
                self._pipes.unregister(pipe.fileobj)
        return bool(ready)

    def _send_some(self) -> None:
        try:
            sent = os.write(self._stdin.fileno(), self._unsent[:CHUNK_BYTES])
        except BrokenPipeError:
            raise SandboxFailure("the sandbox ended before it had read the program") from None
        self._unsent = self._unsent[sent:]
        if not self._unsent:
            self._pipes.unregister(self._stdin)
            self._stdin.close()
