"""A queue without workers, whose jobs a test moves by hand."""

import os
import shutil
import time

from rollq import Client
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store


class Queue:
    """The settings of the test's environment, with the job `id` in both ledger and store."""

    def __init__(self, job_file, home, ledger):
        self.job_file = job_file
        self.home = home
        self.ledger = ledger
        self.client = Client()
        self.store = Store(str(home / "store"))
        (self.id,) = self.store.names_in("jobs")
        self.folder = home / "store/jobs" / self.id
        self.job_store = JobStore(self.store, self.id)
        self.ledger.create(self.job_store.read_state())

    def add_copy(self, job_id, **fields):
        """Adds another job, with the first one's files."""
        shutil.copytree(self.folder, self.folder.with_name(job_id))
        state = self.job_store.read_state().model_copy(update={"id": job_id, **fields})
        JobStore(self.store, job_id).write_state(state)
        self.ledger.create(state)
        return job_id

    def stored_ids(self):
        return set(self.store.names_in("jobs"))


def files_in(folder):
    return {file: file.stat().st_size for file in folder.rglob("*") if file.is_file()}


def make_older(folder, days):
    then = time.time() - days * 24 * 3600
    for file in files_in(folder):
        os.utime(file, (then, then))
