"""The inline driver: the same planner and stages as on Celery workers, in this process."""

import contextlib
import time
from collections.abc import Iterator

from rollq.pipeline.engines.choice import default_engine
from rollq.workers.execution.runner import Runner
from rollq.workers.faults import NoRoom, Outage
from rollq.workers.ledger.ledger import Ledger
from rollq.workers.lifecycle.archive import archive
from rollq.workers.lifecycle.chain import look_at_source
from rollq.workers.plan.planner import ready_units
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store

OUTAGE_WAIT_SECONDS = 1.0
SOURCE_WAIT_SECONDS = 1.0


def run_inline(ledger: Ledger, store: Store, job_id: str) -> Iterator[None]:
    """Runs the job to its end, yielding after each unit so that the caller can show progress."""
    runner = Runner(ledger, store, worker="inline")
    try:
        while True:
            state = ledger.read(job_id)
            if not state.is_active and not state.holder:
                return
            if state.outage:
                time.sleep(OUTAGE_WAIT_SECONDS)
            if state.awaits_source:
                look_at_source(ledger, store, job_id)
                yield
                if ledger.read(job_id).awaits_source:
                    time.sleep(SOURCE_WAIT_SECONDS)
                continue
            if not state.holder:
                runner.take(job_id, default_engine())
                continue
            unit = ready_units(state)[0]
            runner.run(job_id, unit)
            if unit.stage == "update":
                # On a full disk the next unit pauses the job, with the cause.
                with contextlib.suppress(NoRoom, Outage, OSError):
                    archive(ledger, JobStore(store, job_id), job_id)
            yield
    finally:
        runner.jobs.free(lambda job_id: True)
