"""The ledger in Redis: a JSON document for each job, and its batches in chunks."""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from rollq.schemas.errors import RollqError
from rollq.workers.ledger.ledger import Arguments, Result, Transition, UnknownJob
from rollq.workers.ledger.redis_connection import RedisConnection
from rollq.workers.plan.adverts import Advert
from rollq.workers.plan.leases import LEASE_SECONDS
from rollq.workers.plan.planner import live_batches
from rollq.workers.plan.state import JobState

logger = logging.getLogger(__name__)

# Redis serves nobody else while it copies one value.
CHUNK_BYTES = 2**20
UNCOMMITTED_BATCH_SECONDS = 3600
LOCK_MILLISECONDS = 500
# Waits grow, or those who wait would take the processor from the one that they wait for.
FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 0.004, 0.15

# Sorted sets of job ids: all, those that wait, and those that need workers to look at them.
ALL, QUEUED, OPEN = "rollq:jobs", "rollq:queued", "rollq:open"
WORKERS = "rollq:workers"
# More than any time of submission, so that one number orders by priority and then by age.
PRIORITY_WEIGHT = 1e10

# Runs commands if a key still has this SHA-1. A full Redis lets a script go on once it has
# written, and deleting counts: so leases are still renewed, and a job can be marked as paused.
WRITE_IF_UNCHANGED = """
if redis.sha1hex(redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('DEL', 'rollq:nothing')
for _, command in ipairs(cjson.decode(ARGV[2])) do redis.call(unpack(command)) end
return 1
"""

# The lock is not what makes a change safe. It spares many workers from undoing each other's work.
LOCK_AND_READ = """
redis.call('DEL', 'rollq:nothing')
if not redis.call('SET', KEYS[2], 1, 'NX', 'PX', ARGV[1]) then return false end
local text, now = redis.call('GET', KEYS[1]), redis.call('TIME')
if not text then redis.call('DEL', KEYS[2]) end
return {tonumber(now[1]), tonumber(now[2]), text or ''}
"""

Command = tuple[str, ...]


class RedisLedger:
    def __init__(self, url: str, keep_waiting: Callable[[], bool] = lambda: False) -> None:
        connection = RedisConnection(url, keep_waiting)
        self._redis, self._call = connection.client, connection.call
        self._script = self._redis.register_script(WRITE_IF_UNCHANGED)
        self._lock_and_read = self._redis.register_script(LOCK_AND_READ)

    def create(self, state: JobState) -> None:
        """Does nothing if the job is there. Unlike a change, it is refused by a full Redis."""
        self._call(self._redis.zadd, ALL, {state.id: state.submitted_at})
        self._write_if(_state_key(state.id), b"", _writes(state))

    def delete(self, job_id: str) -> None:
        batches = self._call(lambda: list(self._redis.scan_iter(_batch_key(job_id, "*"), 1000)))
        self._write(
            [("DEL", _state_key(job_id)), *(("ZREM", s, job_id) for s in (ALL, QUEUED, OPEN))]
        )
        for key in batches:
            self._call(self._redis.unlink, key)

    def read(self, job_id: str) -> JobState:
        return _parse(job_id, self._call(self._redis.get, _state_key(job_id)))

    def change(
        self,
        job_id: str,
        transition: Transition[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        key, lock = _state_key(job_id), f"rollq:lock:{job_id}"
        while True:
            wait = FIRST_WAIT_SECONDS
            while not (found := self._call(self._lock_and_read, [key, lock], [LOCK_MILLISECONDS])):
                time.sleep(wait)
                wait = min(2 * wait, LONGEST_WAIT_SECONDS)
            *now, before = found
            state = _parse(job_id, before or None)
            batches = live_batches(state)
            result = transition(state, _seconds(now), *args, **kwargs)
            writes, live = _writes(state), live_batches(state)
            if writes[0][-1].encode() == before:
                self._call(self._redis.delete, lock)
                return result
            writes += [("PERSIST", _batch_key(job_id, fence)) for fence in live - batches]
            writes += [("UNLINK", _batch_key(job_id, fence)) for fence in batches - live]
            if self._write_if(key, before, [*writes, ("DEL", lock)]):
                return result

    def write_batch(self, job_id: str, fence: str, payload: bytes) -> None:
        key = _batch_key(job_id, fence)
        starts = range(0, len(payload), CHUNK_BYTES)

        def write(field: int | str, value: bytes | int) -> None:
            pipe = self._redis.pipeline(False)
            pipe.hset(key, field, value).expire(key, UNCOMMITTED_BATCH_SECONDS).execute()

        for index, start in enumerate(starts):
            self._call(write, index, payload[start : start + CHUNK_BYTES])
        self._call(write, "chunks", len(starts))

    def read_batch(self, job_id: str, fence: str) -> bytes:
        key = _batch_key(job_id, fence)
        count = int(self._call(self._redis.hget, key, "chunks") or 0)
        chunks = [self._call(self._redis.hget, key, index) for index in range(count)]
        if not chunks or None in chunks:
            raise RollqError("a batch is gone from Redis. Set its maxmemory-policy to noeviction.")
        return b"".join(chunks)

    def drop_batch(self, job_id: str, fence: str) -> None:
        self._call(self._redis.unlink, _batch_key(job_id, fence))

    def jobs(self, index: str, limit: int = 0) -> list[JobState]:
        """The first of ALL, QUEUED or OPEN. One that cannot be read does not hide the others."""
        ids = [id_.decode() for id_ in self._call(self._redis.zrange, index, 0, limit - 1)]
        texts = self._call(self._redis.mget, list(map(_state_key, ids))) if ids else []
        states = []
        for job_id, text in zip(ids, texts, strict=True):
            try:
                states += [_parse(job_id, text)] if text else []
            except RollqError as error:
                logger.warning("%s", error)
        return states

    def take_turn(self, name: str, seconds: float) -> bool:
        """True for one caller in that time, so that more workers do not make a chore dearer."""
        key = f"rollq:turn:{name}"
        return self._write_if(key, b"", [("SET", key, "1", "PX", str(int(seconds * 1000)))])

    def queue_length(self, queue: str) -> int:
        return int(self._call(self._redis.llen, queue))

    def advertise(self, advert: Advert, lease_seconds: float = LEASE_SECONDS) -> None:
        fresh = advert.model_copy(update={"expires": self.now() + lease_seconds})
        self._write([("HSET", WORKERS, advert.worker, fresh.model_dump_json())])

    def withdraw(self, worker: str) -> None:
        queue = f"rollq.update.{worker}"
        self._write([("HDEL", WORKERS, worker), ("DEL", queue, f"_kombu.binding.{queue}")])

    def live_workers(self) -> list[Advert]:
        now = self.now()
        adverts = list(map(Advert.model_validate_json, self._call(self._redis.hvals, WORKERS)))
        for advert in adverts:
            if advert.expires <= now:
                self.withdraw(advert.worker)
        return sorted((a for a in adverts if a.expires > now), key=lambda advert: advert.worker)

    def now(self) -> float:
        return _seconds(self._call(self._redis.time))

    def info(self) -> dict[str, Any]:
        return dict(self._call(self._redis.info))

    def _write(self, commands: Sequence[Command]) -> None:
        self._write_if("rollq:nothing", b"", commands)

    def _write_if(self, key: str, value: bytes, commands: Sequence[Command]) -> bool:
        digest = hashlib.sha1(value, usedforsecurity=False).hexdigest()
        return bool(self._call(self._script, [key], [digest, json.dumps(commands)]))


def _writes(state: JobState) -> list[Command]:
    place = repr(state.submitted_at - state.priority * PRIORITY_WEIGHT)
    members = {QUEUED: state.state == "queued", OPEN: not state.is_at_rest}
    return [
        ("SET", _state_key(state.id), state.model_dump_json()),
        *(
            ("ZADD", index, place, state.id) if is_member else ("ZREM", index, state.id)
            for index, is_member in members.items()
        ),
    ]


def _parse(job_id: str, text: bytes | None) -> JobState:
    if text is None:
        raise UnknownJob(job_id)
    return JobState.parse(text, f"the ledger's entry for {job_id}")


def _seconds(redis_time: Sequence[int]) -> float:
    """Leases run on Redis's clock, so the workers' clocks need not agree."""
    return redis_time[0] + redis_time[1] / 1e6


def _state_key(job_id: str) -> str:
    return f"rollq:job:{job_id}"


def _batch_key(job_id: str, fence: str) -> str:
    return f"rollq:job:{job_id}:batch:{fence}"
