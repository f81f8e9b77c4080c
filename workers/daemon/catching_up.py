"""Brings every job up to its copy in the store after Redis was away, and may have lost writes."""

import contextlib

from rollq.schemas.errors import RollqError
from rollq.workers.ledger.ledger import UnknownJob
from rollq.workers.ledger.redis_keys import ALL
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.lifecycle.archive import reconcile
from rollq.workers.plan.restoring import is_ahead
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store


class CatchingUp:
    """The chore that finds a lost `resume` or `priority`, as no worker looks at such a job."""

    def __init__(self, ledger: RedisLedger, store: Store, turn_seconds: float) -> None:
        self._ledger = ledger
        self._store = store
        self._turn_seconds = turn_seconds
        self._outages_seen = 0

    def look(self) -> None:
        """Goes through the jobs if there has been an outage, unless another worker just did."""
        outages = self._ledger.outages
        if outages == self._outages_seen:
            return
        self._outages_seen = outages
        if not self._ledger.board.take_turn("catch up", self._turn_seconds):
            return
        for state in self._ledger.jobs(ALL):
            # Whoever next works on the job meets the same error, and shows it.
            with contextlib.suppress(RollqError, OSError, UnknownJob):
                job_store = JobStore(self._store, state.id)
                if is_ahead(job_store.read_state(), state):
                    reconcile(self._ledger, job_store, state.id)
