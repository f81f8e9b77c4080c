"""Keeping the store in step with a ledger that can go back in time."""

import itertools

from rollq.workers.ledger.memory_ledger import MemoryLedger
from rollq.workers.lifecycle.archive import archive
from tests.drivers import drive, submit_inline
from tests.tiny import write_job


class LedgerThatGoesBack(MemoryLedger):
    """Holds `latest` for so many reads, and `earlier` from then on. A change is a read too."""

    def __init__(self, latest, earlier, reads):
        super().__init__()
        self.create(latest)
        self._earlier = earlier
        self.reads_left = reads

    def read(self, job_id):
        if self.reads_left == 0:
            self.create(self._earlier)
        self.reads_left -= 1
        return super().read(job_id)


def test_the_store_keeps_its_progress_whenever_the_ledger_goes_back(tmp_path, model):
    ledger, store, job_id = submit_inline(write_job(tmp_path, model), "train.steps=2")
    earlier = ledger.read(job_id)
    finished = drive(ledger, store, job_id)
    for reads in itertools.count():
        finished.job_store.write_state(finished.state)
        ledger = LedgerThatGoesBack(finished.state, earlier, reads)
        archive(ledger, finished.job_store, job_id)
        if ledger.reads_left >= 0:
            break
        for state in (finished.job_store.read_state(), ledger.read(job_id)):
            assert (state.state, state.step) == ("succeeded", 2), f"after {reads} reads"
    assert reads > 2
