"""Keeps up with the state of every job in a queue, without reading every job each time."""

import contextlib
import math
import time
from typing import NamedTuple

from rollq.workers.faults import Corrupt
from rollq.workers.ledger.ledger import UnknownJob
from rollq.workers.ledger.redis_keys import ALL, OPEN, QUEUED
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.plan.state import JobState, State

RECOUNT_SECONDS = 300


class Headline(NamedTuple):
    """Where a job stands, in brief."""

    state: State
    step: int
    steps: int
    error: str | None
    is_active: bool

    @classmethod
    def of(cls, job: JobState) -> "Headline":
        return cls(job.state, job.step, job.steps, job.error, job.is_active)


class Census:
    """The jobs of a queue. Those at rest are many, so they are read only now and then.

    Until then it misses a job that was removed, or that came and stopped between two readings.
    """

    def __init__(self, ledger: RedisLedger) -> None:
        self._ledger = ledger
        self._jobs: dict[str, Headline] = {}
        self._recount_at = -math.inf
        # The jobs that needed a worker at the last reading.
        self.open_jobs: list[JobState] = []

    def read(self) -> dict[str, Headline]:
        """Returns where each job stands, by its id."""
        if time.monotonic() >= self._recount_at:
            self._jobs = {job.id: Headline.of(job) for job in self._ledger.jobs(ALL)}
            self._recount_at = time.monotonic() + RECOUNT_SECONDS
        queued_jobs = self._ledger.jobs(QUEUED)
        self.open_jobs = self._ledger.jobs(OPEN)
        latest = {job.id: Headline.of(job) for job in [*queued_jobs, *self.open_jobs]}
        at_rest = {job_id: job for job_id, job in self._jobs.items() if not job.is_active}
        just_stopped = self._jobs.keys() - at_rest.keys() - latest.keys()
        for job_id in just_stopped:
            with contextlib.suppress(UnknownJob, Corrupt):
                latest[job_id] = Headline.of(self._ledger.read(job_id))
        self._jobs = at_rest | latest
        return self._jobs
