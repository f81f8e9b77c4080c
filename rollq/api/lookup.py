"""Finds the truest state of a job: in the shared Redis, in a private one, or in the store."""

import contextlib
import functools
import re
from dataclasses import dataclass

from rollq.api.status import JobStatus, is_gone, is_here, status_of
from rollq.schemas.errors import InputError, RollqError, suggest
from rollq.workers.faults import Corrupt, Outage
from rollq.workers.ledger.ledger import UnknownJob
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.plan.restoring import is_ahead
from rollq.workers.plan.state import JobState
from rollq.workers.settings import Settings
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store


@dataclass(frozen=True)
class Found:
    state: JobState
    job_store: JobStore
    # None if the state is the store's.
    ledger: RedisLedger | None = None
    is_lost: bool = False

    def status(self) -> JobStatus:
        try:
            workers = self.ledger.live_workers() if self.ledger else None
        except Outage:
            if not self.state.owner:
                raise
            workers = None  # Its `rollq run` has just ended, and its Redis with it.
        return status_of(self.state, workers, self.is_lost)

    @property
    def is_in_a_run(self) -> bool:
        """Whether a `rollq run` has it, as far as can be told from here."""
        state = self.state
        return bool(state.owner and (state.is_active or state.holder) and not is_gone(state.owner))


class Lookup:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.store = settings, Store(settings.store_url)

    @functools.cached_property
    def ledger(self) -> RedisLedger:
        return RedisLedger(self.settings.require_redis_url())

    def job_store(self, job_id: str) -> JobStore:
        job_store = JobStore(self.store, job_id)
        if not (
            re.fullmatch(r"[\w-]+", job_id) and (job_store.exists() or self._in_ledger(job_id))
        ):
            known = self.store.names_in("jobs")
            fix = suggest(job_id, known) if known else "Check ROLLQ_HOME and ROLLQ_STORE."
            raise InputError(f"there is no job '{job_id}' in the store. {fix}")
        return job_store

    def find(self, job_id: str, needs_redis: bool = True) -> Found:
        """Without `needs_redis`, the store's copy will do if Redis does not answer."""
        job_store = self.job_store(job_id)
        try:
            stored = Found(saved := job_store.read_state(), job_store)
        except (Corrupt, Outage):
            if state := self._in_ledger(job_id):
                return Found(state, job_store, self.ledger)
            raise
        if owner := saved.owner:
            if stored.is_in_a_run and owner.redis_url and is_here(owner):
                with contextlib.suppress(RollqError, UnknownJob):
                    private = RedisLedger(owner.redis_url)
                    return Found(private.read(job_id), job_store, private)
            return stored
        if not self.settings.redis_url:
            return stored
        try:
            state = self.ledger.read(job_id)
        except UnknownJob:
            return Found(saved, job_store, is_lost=True)
        except RollqError:
            if needs_redis:
                raise
            return stored
        return Found(saved if is_ahead(saved, state) else state, job_store, self.ledger)

    def _in_ledger(self, job_id: str) -> JobState | None:
        with contextlib.suppress(UnknownJob):
            return self.ledger.read(job_id) if self.settings.redis_url else None
        return None
