"""Stops, resumes and branches jobs in the test's own process."""

from typing import NamedTuple

from rollq.schemas.job_file import load_job, with_overrides
from rollq.workers.execution.inline import run_inline
from rollq.workers.ledger.memory_ledger import MemoryLedger
from rollq.workers.lifecycle.branch import Branch
from rollq.workers.lifecycle.submit import store_job
from rollq.workers.plan import control
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from tests.drivers import drive, submit_inline


class Submitted(NamedTuple):
    """A job and where it is, in the order in which `drive` and `resumed` take them."""

    ledger: MemoryLedger
    store: Store
    job_id: str

    @property
    def state(self):
        return self.ledger.read(self.job_id)

    @property
    def job_store(self):
        return JobStore(self.store, self.job_id)


def run_until_it_stops(job, *overrides):
    submitted = Submitted(*submit_inline(job, *overrides))
    for _ in run_inline(*submitted):
        pass
    return submitted


def stopped_after(step, stop, job, *overrides):
    """Runs a job to a step, and there applies `stop`: a transition followed by its arguments."""
    submitted = Submitted(*submit_inline(job, *overrides))
    for _ in run_inline(*submitted):
        if submitted.state.step == step:
            submitted.ledger.change(submitted.job_id, *stop)
    return submitted


def resumed(ledger, store, job_id, steps=4, expect="succeeded"):
    ledger.change(job_id, control.resume, steps)
    return drive(ledger, store, job_id, expect)


def branch(parent, tmp_path, step, *overrides, job=None):
    """Submits a branch from the parent's checkpoint at a step, with a job file or the parent's."""
    origin = Branch(parent.job_store, parent.state, step, new_files=job is not None)
    if job:
        child = load_job(job, overrides)
    else:
        child = with_overrides(origin.parent_job.model_dump(), overrides)
    ledger = MemoryLedger()
    store = Store(str(tmp_path / "store"))
    state = store_job(child, store, branch=origin, enqueue=ledger.create)
    return Submitted(ledger, store, state.id)
