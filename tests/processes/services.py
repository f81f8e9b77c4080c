"""Real servers and worker processes, each on a private socket or a loopback port."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

from rollq.local.stack import find_redis_server, is_redis_ready
from rollq.pipeline.system.processes import PYTHON, kill_tree, spawn

ROLLQ = [*PYTHON, "-m", "rollq"]


def tool(name):
    """A program that `make` installed, or else one on PATH."""
    folders = [Path(sys.executable).parent, Path(__file__).parents[2] / ".venv/tools/bin"]
    found = shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]]))
    assert found, f"there is no {name}: run the tests through `make`"
    return found


def wait_until(condition, seconds=120):
    """Returns the first true result. With a time-out, `failure_logs` shows the workers' logs."""
    started = time.monotonic()
    while True:
        result = condition()
        if result:
            return result
        waited = time.monotonic() - started
        assert waited < seconds, f"waited {seconds} s in vain"
        # Ever less often, so that asking does not take a core from what is waited for.
        time.sleep(min(max(0.05, waited / 30), 0.5))


def all_gone(processes):
    def is_gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(is_gone, processes))


def command_of(process):
    """Empty for a process that has just died, as any may between being listed and being read."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.cmdline()
    return []


def fetch(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=30) as response:
        return response.read()
    return None


def rollq(*arguments, **options):
    command = [*ROLLQ, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


@contextlib.contextmanager
def running(command, environment=None, **options):
    process = spawn(list(map(str, command)), env=os.environ | (environment or {}), **options)
    try:
        yield process
    finally:
        kill_tree(process)


@contextlib.contextmanager
def redis_server(*options):
    with tempfile.TemporaryDirectory() as folder, running_redis(Path(folder), *options) as url:
        yield url


@contextlib.contextmanager
def running_redis(folder, *options):
    """It is killed at the end, and finds its data again if given the same folder."""
    program, path = find_redis_server(), folder / "redis.sock"
    assert program, "there is no redis-server: run `make install`"
    command = [program, "--port", 0, "--unixsocket", path, "--dir", folder, "--save", ""]
    with running([*command, "--appendonly", "yes", *options], stdout=subprocess.DEVNULL):
        wait_until(lambda: is_redis_ready(str(path)))
        yield f"unix://{path}"


@contextlib.contextmanager
def mlflow_server(folder, port, host="127.0.0.1", wait=True):
    command = [*PYTHON, "-m", "mlflow", "server", "--host", host, "--port", port]
    command += ["--workers", 1, "--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "PATH": str(folder)}
    with (
        (folder / "mlflow.log").open("a") as log,
        running(command, environment, cwd=folder, stdout=log, stderr=log),
    ):
        wait_until(lambda: not wait or fetch(f"http://{host}:{port}/health"))
        yield


def worker_arguments(stages, *arguments):
    return ["worker", "start", "--stages", stages, "--threads", 1, *arguments]


def worker(stages, environment=None, *arguments, prefix=(), **options):
    return running([*prefix, *ROLLQ, *worker_arguments(stages, *arguments)], environment, **options)
