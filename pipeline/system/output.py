"""Passes on what a user's code prints: as text, and only so much of it."""

import codecs
import contextlib
import os
import threading
import time
from collections.abc import Iterator

from rollq.schemas.errors import printable

MAX_BYTES = 2**20
WINDOW_SECONDS = 600
READ_BYTES = 2**16
# How long a pipe's last output is waited for. A process that escaped its group may hold it open.
DRAIN_SECONDS = 1.0


class Output:
    """What one source prints, on its way to this process's standard error.

    The limit holds over all of the source's processes, so a restart does not renew it.
    """

    def __init__(self, source: str) -> None:
        self._source = source
        self._room = 0
        self._renewed_at = -float("inf")
        self._reader: threading.Thread | None = None

    @contextlib.contextmanager
    def pipe(self) -> Iterator[int]:
        """Yields a descriptor to give to a new process as its standard output and error."""
        read_end, write_end = os.pipe()
        self._reader = threading.Thread(
            target=self._pass_on, args=[read_end], name="output", daemon=True
        )
        self._reader.start()
        try:
            yield write_end
        finally:
            os.close(write_end)

    def drain(self) -> None:
        """Waits until the last words of a process that has ended are passed on."""
        if self._reader:
            self._reader.join(DRAIN_SECONDS)

    def _pass_on(self, read_end: int) -> None:
        # Not by lines: one may never end, and a debugger's prompt has no line feed.
        decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        with open(read_end, "rb", buffering=0) as pipe:
            while chunk := pipe.read(READ_BYTES):
                if self._has_room():
                    text = decoder.decode(chunk).replace("\r\n", "\n").replace("\r", "\n")
                    self._write(printable(text).encode())

    def _has_room(self) -> bool:
        if time.monotonic() - self._renewed_at >= WINDOW_SECONDS:
            self._renewed_at = time.monotonic()
            self._room = MAX_BYTES
        return self._room > 0

    def _write(self, text: bytes) -> None:
        self._room -= len(text)
        if self._room <= 0:
            text += (
                f"\n[{self._source} has printed {MAX_BYTES >> 20} MiB. What more it prints is left "
                f"out, for up to {WINDOW_SECONDS // 60} minutes.]\n"
            ).encode()
        # The pipe must be emptied even if the terminal is gone or the log's disk is full.
        with contextlib.suppress(OSError), open(2, "wb", closefd=False) as standard_error:
            standard_error.write(text)
