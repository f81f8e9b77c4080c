"""The report: shown as it grows, and written to one file that is safe to send."""

import contextlib
import datetime
import getpass
import re
import socket
import sys
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path

from ops.gpu_check.running import ROOT, Run
from rollq.schemas.errors import printable
from rollq.schemas.redaction import redact

# How much of a failure's traceback or log is kept, from its end.
DETAIL_LINES = 30
DETAIL_WIDTH = 300


class Report:
    """What the parts have found. The file is written again after each part."""

    def __init__(self, file: Path, run: Run) -> None:
        self._file = file
        self._run = run
        self._lines: list[str] = []
        self._warnings = 0
        self.failures: list[str] = []

    @contextlib.contextmanager
    def part(self, title: str) -> Iterator[None]:
        started = time.monotonic()
        self.say(f"\n== {title}")
        yield
        self.say(f"({time.monotonic() - started:.0f} s)")
        self._write("UNFINISHED")

    def say(self, text: str) -> None:
        line = self._anonymous(text)
        self._lines.append(line)
        print(line, flush=True)

    def warn(self, text: str) -> None:
        self._warnings += 1
        self.say(f"warning  {text}")

    def fail(self, text: str, details: str = "") -> None:
        self.say(f"FAILED   {text}")
        # Masked before it is cut, as a part of a secret would not be found.
        lines = self._anonymous(details).strip().splitlines()[-DETAIL_LINES:]
        kept = "\n".join(line[:DETAIL_WIDTH] for line in lines)
        self.failures.append(f"{self._anonymous(text)}\n{textwrap.indent(kept, '    ')}".strip())

    def finish(self) -> None:
        verdict = "FAILED" if self.failures else "PASSED"
        verdict += f" (failures: {len(self.failures)}, warnings: {self._warnings})"
        self._write(verdict)
        print(self._failures_section())
        print(f"{verdict}. The report is {self._file}.")

    def _write(self, verdict: str) -> None:
        where = "the CPU, at a tiny size" if self._run.device == "cpu" else "CUDA"
        heading = f"rollq's GPU check on {where}, {datetime.date.today()}: {verdict}"
        text = "\n".join([heading, *self._lines, self._failures_section()])
        self._file.write_text(text, encoding="utf-8")

    def _failures_section(self) -> str:
        return "\n== Failures\n" + "\n\n".join(self.failures) + "\n" if self.failures else ""

    def _anonymous(self, text: str) -> str:
        """Masks secrets, the names of user and machine, and the folders that may hold those."""
        folders = {
            sys.base_prefix: "PYTHON",
            sys.prefix: "ENVIRONMENT",
            str(Path.home()): "~",
            str(ROOT): ".",
            str(self._run.scratch): "SCRATCH",
        }
        text = redact(text)
        # The longest first, as one may be inside another.
        for folder in sorted(folders.keys() - {"/"}, key=len, reverse=True):
            text = re.sub(rf"(?<![\w/]){re.escape(folder)}\b", folders[folder], text)
        for name, mask in ((socket.gethostname(), "HOST"), (_user_name(), "USER")):
            if name:
                text = re.sub(rf"(?<![a-zA-Z0-9]){re.escape(name)}(?![a-zA-Z0-9])", mask, text)
        return printable(text)


def _user_name() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return None
