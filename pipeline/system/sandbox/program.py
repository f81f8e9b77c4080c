"""What every type of sandbox takes and gives: a program, and the result of running it."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rollq.pipeline.system.sandbox import runner
from rollq.schemas.sections.sandbox import SandboxConfig

MB = 2**20
MAX_FILES = 10_000
RUNNER_SOURCE = Path(runner.__file__).read_text(encoding="utf-8")

Limit = Literal["time", "memory", "files", "output"]


@dataclass(frozen=True)
class Program:
    """A Python script, with all that it is given."""

    code: str
    stdin: str = ""
    # Text files to put beside it, by their relative paths.
    files: Mapping[str, str] = field(default_factory=dict)
    # Whether the value of a last expression is printed, as in a notebook.
    shows_last_value: bool = False


@dataclass(frozen=True)
class Result:
    """How a program ended, and what it printed."""

    stdout: str
    stderr: str
    # 128 + N if signal N ended it.
    status: int
    # What counted against its time limit.
    seconds: float
    # The limit at which it was stopped. At others it gets an exception, such as MemoryError.
    limit: Limit | None = None


def request_for(program: Program, config: SandboxConfig) -> str:
    """Returns the line that the runner reads on its standard input."""
    limits = {
        "seconds": config.timeout_seconds,
        "memory": config.memory_mb * MB,
        "file_size": config.files_mb * MB,
    }
    return json.dumps(dataclasses.asdict(program) | limits) + "\n"


def wall_clock_limit(config: SandboxConfig) -> float:
    """Returns the seconds after which a program is stopped where its sleep cannot be measured."""
    return 3 * config.timeout_seconds + 5


def shell_status(return_code: int) -> int:
    """Returns the status that a shell shows for a return code, which is negative for a signal."""
    return 128 - return_code if return_code < 0 else return_code


def describe_limit(limit: Limit, config: SandboxConfig) -> str:
    """Names a limit with its value, such as `the time limit of 10 s`."""
    return {
        "time": f"the time limit of {config.timeout_seconds:g} s",
        "memory": f"the memory limit of {config.memory_mb} MB",
        "files": f"the limit of {MAX_FILES:,} files",
        "output": f"the output limit of {config.output_mb} MB",
    }[limit]
