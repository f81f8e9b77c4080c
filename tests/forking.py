"""Runs a rollq command in a process of its own, forked from one that has done the imports.

Importing torch, transformers and MLflow takes ten seconds, and a fork a tenth of one. That is what
lets each test have its own workers. What a fresh interpreter does is tested through `services`.
"""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from rollq.pipeline.system.processes import kill_tree

ROOT = Path(__file__).parents[1]
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["tests.warm_imports"])


class Forked:
    """A running command, with those methods of `subprocess.Popen` that tests use."""

    def __init__(self, arguments, environment, stdout, stderr):
        self._arguments = [str(argument) for argument in arguments]
        given = (self._arguments, environment, str(stdout), str(stderr))
        with contextlib.chdir(ROOT):  # Where the server finds the module to preload.
            multiprocessing.forkserver.ensure_running()
        self._process = FORK_SERVER.Process(target=_run_command, args=given)
        self._process.start()
        self.pid = self._process.pid
        self.terminate = self._process.terminate
        self.kill = self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._arguments, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


@contextlib.contextmanager
def forked(arguments, log, environment=None, stdout=None):
    """Starts `rollq ARGUMENTS`, with its output in the file `log`, and kills it at the end."""
    Path(log).touch()
    process = Forked(arguments, os.environ | (environment or {}), stdout or log, log)
    try:
        yield process
    finally:
        kill_tree(process)


def forked_rollq(*arguments):
    """Runs a command to its end, and returns its status and output as `subprocess.run` does."""
    with tempfile.TemporaryDirectory() as folder:
        stdout = Path(folder, "stdout")
        stderr = Path(folder, "stderr")
        with forked(arguments, log=stderr, stdout=stdout) as process:
            status = process.wait(240)
        return subprocess.CompletedProcess(
            arguments, status, stdout.read_text(), stderr.read_text()
        )


def _run_command(arguments, environment, stdout, stderr):
    os.setpgid(0, 0)  # So that a test can send Ctrl-C to the whole group, as a terminal does.
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, file in ((1, stdout), (2, stderr)):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    threading.Thread(target=_exit_with_the_test, daemon=True).start()

    import tests.warm_imports  # noqa: F401  The server hides an ImportError of its own.
    from rollq.cli import main

    sys.argv = ["rollq", *arguments]
    main()


def _exit_with_the_test():
    multiprocessing.parent_process().join()
    os._exit(1)
