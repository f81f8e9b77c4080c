"""The ledger in Redis: a JSON document for each job, and its batches in chunks."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from typing import Any

from tenacity import Retrying, retry_if_result, wait_exponential

from rollq.schemas.errors import RollqError
from rollq.workers.ledger.ledger import Arguments, Payload, Result, Transition, parse_state
from rollq.workers.ledger.redis_connection import RedisConnection
from rollq.workers.plan.adverts import Advert
from rollq.workers.plan.leases import DEFAULT_LEASE_SECONDS
from rollq.workers.plan.planner import live_batches
from rollq.workers.plan.state import JobState

logger = logging.getLogger(__name__)

# Redis serves nobody else while it copies one value.
CHUNK_BYTES = 2**20
UNCOMMITTED_BATCH_SECONDS = 3600
LOCK_MILLISECONDS = 500
# Waits for the lock double, or those who wait would take the processor from the one who has it.
FIRST_WAIT_SECONDS = 0.004
LONGEST_WAIT_SECONDS = 0.15

# Sorted sets of job ids: all, those that wait, and those that need workers to look at them.
ALL = "rollq:jobs"
QUEUED = "rollq:queued"
OPEN = "rollq:open"
# A hash of the workers' adverts, by name.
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

# Takes a job's lock and returns the time and its document, or returns nothing if it is locked.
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
    """The ledger that a pool shares, which also lists the pool's jobs and workers."""

    def __init__(self, url: str, keep_waiting: Callable[[], bool] = lambda: False) -> None:
        connection = RedisConnection(url, keep_waiting)
        self._redis = connection.client
        self._call = connection.call
        self._write_script = self._redis.register_script(WRITE_IF_UNCHANGED)
        self._lock_script = self._redis.register_script(LOCK_AND_READ)
        self._until_locked = Retrying(
            retry=retry_if_result(lambda reply: not reply),
            wait=wait_exponential(multiplier=FIRST_WAIT_SECONDS, max=LONGEST_WAIT_SECONDS),
        )

    def create(self, state: JobState) -> None:
        """Enters a job, unless it is there. Unlike a change, this is refused by a full Redis."""
        self._call(self._redis.zadd, ALL, {state.id: state.submitted_at})
        commands = _state_commands(state, state.model_dump_json())
        self._write_if(_state_key(state.id), b"", commands)

    def delete(self, job_id: str) -> None:
        pattern = _batch_key(job_id, "*")
        batch_keys = self._call(lambda: list(self._redis.scan_iter(pattern, count=1000)))
        removals = [("ZREM", index, job_id) for index in (ALL, QUEUED, OPEN)]
        self._write([("DEL", _state_key(job_id)), *removals])
        for key in batch_keys:
            self._call(self._redis.unlink, key)

    def read(self, job_id: str) -> JobState:
        return parse_state(job_id, self._call(self._redis.get, _state_key(job_id)))

    def change(
        self,
        job_id: str,
        transition: Transition[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Applies a transition, and starts over if another change has got in before its write."""
        while True:
            now, old_document = self._lock_and_read(job_id)
            state = parse_state(job_id, old_document)
            live_before = live_batches(state)
            result = transition(state, now, *args, **kwargs)
            document = state.model_dump_json()
            if document.encode() == old_document:
                self._call(self._redis.delete, _lock_key(job_id))
                return result
            live = live_batches(state)
            commands = [
                *_state_commands(state, document),
                *(("PERSIST", _batch_key(job_id, fence)) for fence in live - live_before),
                *(("UNLINK", _batch_key(job_id, fence)) for fence in live_before - live),
                ("DEL", _lock_key(job_id)),
            ]
            if self._write_if(_state_key(job_id), old_document, commands):
                return result

    def write_batch(self, job_id: str, fence: str, payload: Payload) -> None:
        """Writes a batch as a hash of chunks, which expires unless it is committed."""
        key = _batch_key(job_id, fence)
        starts = range(0, len(payload), CHUNK_BYTES)

        def write(field: int | str, value: Payload | int) -> None:
            pipe = self._redis.pipeline(transaction=False)
            pipe.hset(key, field, value).expire(key, UNCOMMITTED_BATCH_SECONDS).execute()

        for index, start in enumerate(starts):
            self._call(write, index, payload[start : start + CHUNK_BYTES])
        self._call(write, "chunks", len(starts))

    def read_batch(self, job_id: str, fence: str) -> Payload:
        key = _batch_key(job_id, fence)
        count = int(self._call(self._redis.hget, key, "chunks") or 0)
        # It grows in place, where joining the chunks would take twice the memory.
        payload = bytearray()
        for index in range(max(1, count)):
            chunk = self._call(self._redis.hget, key, index)
            if not count or chunk is None:
                raise RollqError(
                    "a batch is gone from Redis. Set its maxmemory-policy to noeviction."
                )
            payload += chunk
        return memoryview(payload)

    def drop_batch(self, job_id: str, fence: str) -> None:
        self._call(self._redis.unlink, _batch_key(job_id, fence))

    def jobs(self, index: str, limit: int = 0) -> list[JobState]:
        """Returns the first `limit` jobs of ALL, QUEUED or OPEN, or by default every one.

        A job that cannot be read does not hide the others.
        """
        members = self._call(self._redis.zrange, index, 0, limit - 1)
        if not members:
            return []
        job_ids = [member.decode() for member in members]
        documents = self._call(self._redis.mget, [_state_key(job_id) for job_id in job_ids])
        states = []
        for job_id, document in zip(job_ids, documents, strict=True):
            if not document:
                continue
            try:
                states.append(parse_state(job_id, document))
            except RollqError as error:
                logger.warning("%s", error)
        return states

    def take_turn(self, name: str, seconds: float) -> bool:
        """Returns True to one caller in that time, so that more workers make a chore no dearer."""
        key = f"rollq:turn:{name}"
        milliseconds = int(seconds * 1000)
        return self._write_if(key, b"", [("SET", key, "1", "PX", str(milliseconds))])

    def queue_length(self, queue: str) -> int:
        """Returns how many messages wait in a Celery queue."""
        return int(self._call(self._redis.llen, queue))

    def advertise(self, advert: Advert, lease_seconds: float = DEFAULT_LEASE_SECONDS) -> None:
        """Lists a worker as live for the length of a lease."""
        fresh = advert.model_copy(update={"expires": self.now() + lease_seconds})
        self._write([("HSET", WORKERS, advert.worker, fresh.model_dump_json())])

    def withdraw(self, worker: str) -> None:
        """Removes a worker's advert, and its private queue of updates."""
        queue = f"rollq.update.{worker}"
        self._write([("HDEL", WORKERS, worker), ("DEL", queue, f"_kombu.binding.{queue}")])

    def live_workers(self) -> list[Advert]:
        """Returns the workers' adverts in order of name, and withdraws those that have run out."""
        now = self.now()
        live = []
        for document in self._call(self._redis.hvals, WORKERS):
            advert = Advert.model_validate_json(document)
            if advert.expires > now:
                live.append(advert)
            else:
                self.withdraw(advert.worker)
        return sorted(live, key=lambda advert: advert.worker)

    def now(self) -> float:
        """Returns the time on Redis's clock. Leases run on it, so the workers' need not agree."""
        seconds, microseconds = self._call(self._redis.time)
        return _as_seconds(seconds, microseconds)

    def info(self) -> dict[str, Any]:
        """Returns the server's answer to INFO."""
        return dict(self._call(self._redis.info))

    def _lock_and_read(self, job_id: str) -> tuple[float, bytes]:
        """Waits for the job's lock, and returns the time and its document, which may be empty."""
        keys = [_state_key(job_id), _lock_key(job_id)]
        reply = self._until_locked(self._call, self._lock_script, keys, [LOCK_MILLISECONDS])
        seconds, microseconds, document = reply
        return _as_seconds(seconds, microseconds), document

    def _write(self, commands: Sequence[Command]) -> None:
        """Runs the commands atomically, even on a full Redis."""
        self._write_if("rollq:nothing", b"", commands)

    def _write_if(self, key: str, value: bytes, commands: Sequence[Command]) -> bool:
        """Runs the commands atomically if the key has this value, and returns whether it had.

        A key that does not exist has the empty value.
        """
        digest = hashlib.sha1(value, usedforsecurity=False).hexdigest()
        return bool(self._call(self._write_script, [key], [digest, json.dumps(commands)]))


def _state_commands(state: JobState, document: str) -> list[Command]:
    """Returns the commands that write a job's document, and keep it in or out of each index."""
    score = repr(state.submitted_at - state.priority * PRIORITY_WEIGHT)
    memberships = {QUEUED: state.state == "queued", OPEN: not state.is_at_rest}
    commands: list[Command] = [("SET", _state_key(state.id), document)]
    for index, is_member in memberships.items():
        if is_member:
            commands.append(("ZADD", index, score, state.id))
        else:
            commands.append(("ZREM", index, state.id))
    return commands


def _as_seconds(seconds: int, microseconds: int) -> float:
    return seconds + microseconds / 1e6


def _state_key(job_id: str) -> str:
    return f"rollq:job:{job_id}"


def _lock_key(job_id: str) -> str:
    return f"rollq:lock:{job_id}"


def _batch_key(job_id: str, fence: str) -> str:
    return f"rollq:job:{job_id}:batch:{fence}"
