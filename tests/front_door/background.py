"""A command that runs in the background, as in another terminal, and what it leaves in MLflow."""

import contextlib
import re

import psutil

from rollq import Client
from rollq.workers.settings import Settings
from rollq.workers.tracking.mlflow_setup import connect
from tests.processes.forking import forked
from tests.processes.services import ROLLQ, running, wait_until


class Run:
    def __init__(self, process, log):
        self.process = process
        self._log = log

    def wait_for(self, pattern):
        def found():
            has_exited = self.process.poll() is not None
            match = re.search(pattern, self._log.read_text())
            assert match or not has_exited, self._log.read_text()
            return match

        return wait_until(found)

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@contextlib.contextmanager
def started(folder, *arguments):
    """Starts `rollq ARGUMENTS` in a fresh interpreter, with its output in the file `log`."""
    with (
        (folder / "log").open("w") as log,
        running([*ROLLQ, *arguments], stdout=log, stderr=log, start_new_session=True) as process,
    ):
        yield Run(process, folder / "log")


@contextlib.contextmanager
def started_by_fork(folder, *arguments):
    """Starts the command sooner than `started` does. What it starts in turn is not forked."""
    with forked(arguments, folder / "log") as process:
        yield Run(process, folder / "log")


def mlflow_status(job_id):
    run_id = Client().status(job_id).mlflow_run_id
    return connect(Settings.from_environment()).get_run(run_id).info.status
