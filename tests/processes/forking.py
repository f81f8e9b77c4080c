"""Starts real processes quickly, by forking them from a server that has done the imports.

Importing torch, transformers and MLflow takes ten seconds, and a fork a twentieth of one. That is
what lets each test have its own workers. `services` starts them in a fresh interpreter.
"""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

from rollq.pipeline.system.processes import kill_tree

ROOT = Path(__file__).parents[2]


class Forked:
    """A process that calls a function, with those members of `subprocess.Popen` that are used."""

    def __init__(self, environment, function, *arguments):
        self._process = _fork_server().Process(
            target=_call, args=(environment, function, arguments)
        )
        self._process.start()
        self.pid = self._process.pid
        self.terminate = self._process.terminate
        self.kill = self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)


@contextlib.contextmanager
def forked(arguments, log, environment=None, stdout=None, prepare=None):
    """Starts `rollq ARGUMENTS`, with its output in the file `log`, and kills it at the end.

    `prepare` is called in the new process first.
    """
    Path(log).touch()
    words = [str(argument) for argument in arguments]
    environment = os.environ | (environment or {})
    process = Forked(environment, _run_command, words, stdout or log, log, prepare)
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


def fork_child(command, env, stdout, start_new_session, **unused):
    """Takes the place of `spawn` for a `Child`, such as a reward's process."""
    *_python, module, descriptor, code_folder = command
    # A descriptor travels to the fork only as a connection.
    with Connection(os.dup(int(descriptor))) as connection, Connection(os.dup(stdout)) as output:
        return Forked(env, _run_child, module, connection, output, code_folder, start_new_session)


def fork_rank(command, env, start_new_session, **unused):
    """Takes the place of `spawn` for a rank."""
    module, *arguments = command[command.index("-m") + 1 :]
    return Forked(env, _run_module, module, arguments, start_new_session)


def call_in_fork(function, *arguments):
    """Returns what the function returns in a process of its own."""
    with ProcessPoolExecutor(1, _fork_server()) as process:
        return process.submit(function, *arguments).result()


def _fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.processes.warm_imports"])
    # It finds that module there. And no import may start CUDA, which a fork could not use or hide.
    with contextlib.chdir(ROOT), mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        multiprocessing.forkserver.ensure_running()
    return context


def _call(environment, function, arguments):
    import tests.processes.warm_imports  # noqa: F401  The server hides an ImportError of its own.

    os.environ.clear()
    os.environ.update(environment)
    threading.Thread(target=_exit_with_the_test, daemon=True).start()
    function(*arguments)


def _exit_with_the_test():
    multiprocessing.parent_process().join()
    os._exit(1)


def _run_command(words, stdout, stderr, prepare):
    from rollq.cli import main

    if prepare:
        prepare()
    for descriptor, file in ((1, stdout), (2, stderr)):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    sys.argv = ["rollq", *words]
    main()


def _run_child(module, connection, output, code_folder, start_new_session):
    with output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    descriptor = os.dup(connection.fileno())
    connection.close()
    _run_module(module, [str(descriptor), code_folder], start_new_session)


def _run_module(module, arguments, start_new_session):
    if start_new_session:
        os.setsid()
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__")
