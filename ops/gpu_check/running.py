"""Runs a part of the check in a child process, until its deadline."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
# Its sitecustomize.py keeps Python from importing the packages that the check does without.
BLOCKING = Path(__file__).with_name("blocking")
# Names the file to which a child appends what it finds, so that it outlasts a crash.
EVENTS_VARIABLE = "GPU_CHECK_EVENTS"


class Ended(NamedTuple):
    """How a child ended, and what it had found by then."""

    # None if it was stopped at its deadline.
    status: int | None
    events: list[dict[str, Any]]
    output: str

    @property
    def how(self) -> str:
        if self.status is None:
            return "did not end in time. To allow it more, raise --minutes."
        return f"ended with status {self.status}."


@dataclass
class Run:
    """What all parts of one check share."""

    device: str
    scratch: Path
    # Of the present part, on the monotonic clock.
    deadline: float = math.inf
    # How many run the contracts.
    processes: int = 1

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def python(self, module: str, *arguments: str, blocked: bool = True) -> Ended:
        """Runs a module, and then ends whatever it has started."""
        events = self.scratch / f"{module}.jsonl"
        log = self.scratch / f"{module}.log"
        events.write_text("")
        environment = self._environment(blocked) | {EVENTS_VARIABLE: str(events)}
        with log.open("w") as output:
            child = subprocess.Popen(
                [sys.executable, "-m", module, *arguments],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            status = child.wait(self.seconds_left)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        # What follows the last line feed is empty, or was cut short.
        lines = events.read_text().split("\n")[:-1]
        return Ended(status, list(map(json.loads, lines)), log.read_text(errors="replace"))

    def _environment(self, blocked: bool) -> dict[str, str]:
        folders = [BLOCKING, ROOT] if blocked else [ROOT]
        search_path = filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")])
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(search_path),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "HF_HUB_OFFLINE": "1",
            "ROLLQ_HOME": str(self.scratch / "home"),
        }
        if self.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        return environment


def record(**event: Any) -> None:
    """Passes something that this child has found to the parent."""
    with Path(os.environ[EVENTS_VARIABLE]).open("a") as file:
        file.write(json.dumps(event) + "\n")
