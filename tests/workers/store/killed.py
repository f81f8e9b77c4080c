"""What processes do that a test is to find killed, or stopped, at a known point."""

import os
import signal
import sys
from unittest import mock

from rollq.cli import main
from rollq.pipeline.preflight import check_model
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.scratch import scratch_folder
from rollq.workers.store.shared_inputs import SharedInputs


def die_while_staging(parent=None):
    with scratch_folder(parent) as folder:
        (folder / "weights").write_bytes(bytes(1000))
        os.kill(os.getpid(), signal.SIGKILL)


def submit_until_copied(number, *arguments):
    """Runs `rollq submit`, which gets a signal once the job's inputs are in the store."""
    write_job = JobStore.write_job

    def write_and_signal(self, gather):
        job = write_job(self, gather)
        signal.raise_signal(number)
        return job

    sys.argv = ["rollq", "submit", *map(str, arguments)]
    # The check of the model is not the subject, and would start an interpreter.
    with (
        mock.patch.object(JobStore, "write_job", write_and_signal),
        mock.patch.object(check_model, "_find_problem_in_child", return_value=None),
    ):
        main()


def sweep_until_copied(number, *arguments):
    """Runs `rollq submit --sweep`, which gets a signal once the shared inputs are in the store."""
    write = SharedInputs.write

    def write_and_signal(self, folders):
        manifests = write(self, folders)
        signal.raise_signal(number)
        return manifests

    sys.argv = ["rollq", "submit", *map(str, arguments)]
    with mock.patch.object(SharedInputs, "write", write_and_signal):
        main()
