"""Runs a program with the worker's own rights, for a job that asks for no sandbox."""

import contextlib
import dataclasses
import tempfile
import time
from subprocess import PIPE

from rollq.pipeline.system.process_group import ProcessGroup
from rollq.pipeline.system.processes import spawn
from rollq.pipeline.system.sandbox.exchange import Exchange
from rollq.pipeline.system.sandbox.interpreter import environment_in, runner_command
from rollq.pipeline.system.sandbox.mounts import FOLDER
from rollq.pipeline.system.sandbox.program import Program, Result, request_for, wall_clock_limit
from rollq.schemas.sections.sandbox import SandboxConfig


def run_unsandboxed(program: Program, config: SandboxConfig) -> Result:
    """Runs a program in a temporary folder, with the limits that hold for a single process."""
    with (
        tempfile.TemporaryDirectory(prefix="rollq-program-", ignore_cleanup_errors=True) as folder,
        spawn(
            runner_command(),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            cwd=folder,
            env=environment_in(folder),
            start_new_session=True,
        ) as process,
        contextlib.closing(ProcessGroup(process)),
    ):
        exchange = Exchange(process, config.output_mb)
        exchange.wait_until_ready()
        started_at = time.monotonic()
        deadline = started_at + wall_clock_limit(config)
        limit = exchange.run(
            request_for(program, config), lambda: "time" if time.monotonic() > deadline else None
        )
        result = exchange.result(limit, time.monotonic() - started_at)
    # The folder's name differs from run to run.
    stdout, stderr = (text.replace(folder, FOLDER) for text in (result.stdout, result.stderr))
    return dataclasses.replace(result, stdout=stdout, stderr=stderr)
