"""The ledger in Redis: each job's document, its units and its batches."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from tenacity import Retrying, retry_if_exception_type, wait_random_exponential

from rollq.schemas.errors import RollqError
from rollq.schemas.job import Stage
from rollq.workers.ledger.board import Backlog, Board
from rollq.workers.ledger.ledger import Arguments, Payload, Result, Transition, parse_state
from rollq.workers.ledger.redis_connection import RedisConnection
from rollq.workers.ledger.redis_job import OPTIMISER, Overtaken, RedisJob
from rollq.workers.ledger.redis_keys import (
    ALL,
    LISTINGS,
    OPEN,
    QUEUED,
    JobKeys,
    claim_name,
    role_name,
)
from rollq.workers.ledger.redis_scripts import Scripts
from rollq.workers.ledger.roster import Roster
from rollq.workers.plan.adverts import Advert
from rollq.workers.plan.leases import DEFAULT_LEASE_SECONDS
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Unit

logger = logging.getLogger(__name__)

# Redis serves nobody else while it copies one value.
CHUNK_BYTES = 2**20
UNCOMMITTED_BATCH_SECONDS = 3600
# A change that was overtaken waits for a random time of up to this, which doubles with each try.
FIRST_WAIT_SECONDS = 0.002
LONGEST_WAIT_SECONDS = 0.2
MAX_KNOWN_DOCUMENTS = 64


class RedisLedger:
    """The ledger that a pool shares. Its `board` lists the work, and its `roster` the workers."""

    def __init__(
        self,
        url: str,
        keep_waiting: Callable[[], bool] = lambda: False,
        lease_seconds: float = DEFAULT_LEASE_SECONDS,
    ) -> None:
        connection = RedisConnection(url, keep_waiting)
        self._connection = connection
        self._redis = connection.client
        self._call = connection.call
        self._scripts = Scripts(connection, lease_seconds)
        # The latest document seen of each job, which is fetched again only if it has changed.
        self._known: dict[str, bytes] = {}
        self._until_written = Retrying(
            retry=retry_if_exception_type(Overtaken),
            wait=wait_random_exponential(FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS),
        )
        self.board = Board(self._scripts, migrate=self._migrate)
        self.roster = Roster(self._scripts, lease_seconds)

    @property
    def outages(self) -> int:
        """A number that grows whenever this process finds Redis away."""
        return self._connection.outages

    def create(self, state: JobState) -> None:
        """Enters a job, unless it is there. Unlike a change, this is refused by a full Redis."""
        self._call(self._redis.zadd, ALL, {state.id: state.submitted_at})
        job = self._look_at(state.id, for_change=True)
        if not job.document:
            with contextlib.suppress(Overtaken):
                job.write(job.adopt(state.model_copy()))

    def delete(self, job_id: str) -> None:
        keys = JobKeys(job_id)
        batch_keys = self._call(lambda: list(self._redis.scan_iter(keys.batch("*"), count=1000)))
        self._scripts.write(
            [
                ("UNLINK", keys.document, keys.roles, keys.spans, *keys.of_units()),
                ("HDEL", LISTINGS, job_id),
                *(("ZREM", index, job_id) for index in (ALL, QUEUED, OPEN)),
            ]
        )
        for key in batch_keys:
            self._call(self._redis.unlink, key)

    def read(self, job_id: str) -> JobState:
        return self._look_at(job_id, for_change=False).state()

    def change(
        self,
        job_id: str,
        transition: Transition[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Applies a transition, and starts over if what it read has changed before its write.

        Changes to different units do not get in each other's way.
        """

        def attempt() -> Result:
            job = self._look_at(job_id, for_change=True)
            state = job.state()
            result = transition(state, job.now.time, *args, **kwargs)
            job.write(state)
            self._known[job_id] = job.document
            return result

        return self._until_written(attempt)

    def renew_claim(self, job_id: str, unit: Unit, fence: str, seconds: float) -> bool:
        return self._renew(JobKeys(job_id).claims, claim_name(unit, fence), seconds)

    def renew_optimiser(self, job_id: str, worker: str, seconds: float) -> bool:
        return self._renew(JobKeys(job_id).roles, role_name(OPTIMISER, worker), seconds)

    def write_batch(self, job_id: str, fence: str, payload: Payload) -> None:
        """Writes a batch as a hash of chunks, which expires unless it is committed."""
        key = JobKeys(job_id).batch(fence)
        starts = range(0, len(payload), CHUNK_BYTES)

        def write(index: int, chunk: Payload) -> None:
            pipe = self._redis.pipeline(transaction=False)
            pipe.hset(key, mapping={index: chunk, "chunks": len(starts)})
            pipe.expire(key, UNCOMMITTED_BATCH_SECONDS).execute()

        for index, start in enumerate(starts):
            self._call(write, index, payload[start : start + CHUNK_BYTES])

    def read_batch(self, job_id: str, fence: str) -> Payload | None:
        key = JobKeys(job_id).batch(fence)
        count, first = self._call(self._redis.hmget, key, ["chunks", 0])
        if count is None or first is None:
            return None
        # It grows in place, where joining the chunks would take twice the memory.
        payload = bytearray(first)
        for index in range(1, int(count)):
            chunk = self._call(self._redis.hget, key, index)
            if chunk is None:
                return None
            payload += chunk
        return memoryview(payload)

    def drop_batch(self, job_id: str, fence: str) -> None:
        self._call(self._redis.unlink, JobKeys(job_id).batch(fence))

    def jobs(self, index: str) -> list[JobState]:
        """Returns the jobs of ALL, QUEUED or OPEN, without their units or the ends of their leases.

        A job that cannot be read does not hide the others.
        """
        members = self._call(self._redis.zrange, index, 0, -1)
        if not members:
            return []
        job_ids = [member.decode() for member in members]
        documents = self._call(self._redis.mget, [JobKeys(job_id).document for job_id in job_ids])
        states = []
        for job_id, document in zip(job_ids, documents, strict=True):
            if not document:
                continue
            try:
                states.append(parse_state(job_id, document))
            except RollqError as error:
                logger.warning("%s", error)
        return states

    def backlog(self) -> dict[Stage, Backlog]:
        """Returns, for each stage, the units of all jobs that wait for a worker."""
        return self.board.backlog()

    def live_workers(self) -> list[Advert]:
        """Returns the adverts of the workers that are alive, in order of name."""
        return self.roster.adverts()

    def info(self) -> dict[str, Any]:
        """Returns the server's answer to INFO."""
        return dict(self._call(self._redis.info))

    def _look_at(self, job_id: str, *, for_change: bool) -> RedisJob:
        job = RedisJob(self._scripts, job_id, self._known.get(job_id, b""), for_change=for_change)
        if len(self._known) > MAX_KNOWN_DOCUMENTS:
            self._known.clear()
        self._known[job_id] = job.document
        return job

    def _renew(self, leases: str, name: str, seconds: float) -> bool:
        return bool(self._scripts.run("renew", leases=leases, name=name, seconds=seconds))

    def _migrate(self, job_id: str) -> None:
        """Writes a job of an earlier format back in today's, as any change to it does."""
        self.change(job_id, lambda state, now: None)
