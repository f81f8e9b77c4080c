"""The Lua scripts through which the ledger reads and writes atomically. None knows a job's rules.

Leases run on a clock of their own, which Redis keeps. It follows Redis's time, but never goes back,
and all but stands still while no worker gets through. So neither an outage nor a clock that is set
makes a lease run out early or late.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from rollq.workers.ledger.redis_connection import RedisConnection
from rollq.workers.plan.leases import tick_seconds

# Some worker gets through at every tick, so a longer gap than this is silence.
SILENCE_TICKS = 3

Command = tuple[str | int | float, ...]

READ_TIME = """
local reply = redis.call('TIME')
local time = reply[1] + reply[2] / 1e6
"""

# Sets `clock` from `time`, and `given` from the arguments. A full Redis lets a script go on once it
# has written, and deleting counts: so leases are still renewed, and a job can be marked as paused.
PRELUDE = """
local given = cjson.decode(ARGV[1])
local last = redis.call('HMGET', 'rollq:clock', 'time', 'clock')
local passed = time - (last[1] or time)
if passed < 0 then passed = 0 elseif passed > given.silence then passed = 0.1 end
local clock = (last[2] or 0) + passed
local function text(number) return string.format('%.6f', number) end
local function start_writing()
    redis.call('DEL', 'rollq:nothing')
    redis.call('HSET', 'rollq:clock', 'time', text(time), 'clock', text(clock))
end
local function digest_of(key) return redis.sha1hex(redis.call('GET', key) or '') end
local function run(commands)
    local replies = {}
    for index, command in ipairs(commands) do replies[index] = redis.call(unpack(command)) end
    return replies
end
"""

SCRIPTS = {
    # Returns the times, a job's document unless the caller has it, and the ends of its leases.
    "read_job": """
        if given.for_change then start_writing() end
        local document = redis.call('GET', given.document) or ''
        if redis.sha1hex(document) == given.digest then document = false end
        local roles = redis.call('ZRANGE', given.roles, 0, -1, 'WITHSCORES')
        return {text(time), text(clock), document, roles}
    """,
    # Runs commands that read, unless a document has changed.
    "query": """
        if given.digest and digest_of(given.document) ~= given.digest then return false end
        return run(given.commands)
    """,
    "write": """
        start_writing()
        return run(given.commands)
    """,
    # Runs commands if a job's document, and some of its units, are as they were read.
    "write_job": """
        if digest_of(given.document) ~= given.digest then return 0 end
        for key, entry in pairs(given.entries) do
            if (redis.call('HGET', given.units, key) or '') ~= entry then return 0 end
        end
        start_writing()
        if given.drops_batches then
            for _, entry in ipairs(redis.call('HVALS', given.units)) do
                local output = cjson.decode(entry).output
                if output then redis.call('UNLINK', given.batch_prefix .. output) end
            end
        end
        run(given.commands)
        return 1
    """,
    # Extends a lease, if it is still there.
    "renew": """
        start_writing()
        if not redis.call('ZSCORE', given.leases, given.name) then return 0 end
        redis.call('ZADD', given.leases, text(clock + given.seconds), given.name)
        return 1
    """,
    # Returns 1 to one caller in each stretch of time.
    "take_turn": """
        start_writing()
        if tonumber(redis.call('HGET', given.turns, given.name) or 0) > clock then return 0 end
        redis.call('HSET', given.turns, given.name, text(clock + given.seconds))
        return 1
    """,
    # Returns the ids in a part of a sorted set of jobs, and their listings.
    "read_listings": """
        local ids = redis.call('ZRANGE', given.index, given.first, given.last)
        local listings = {}
        for index, id in ipairs(ids) do listings[index] = redis.call('HGET', given.listings, id) end
        return {ids, listings}
    """,
    # Finds the first waiting unit of the first choice that has one, and hides it from other callers
    # for a moment. So workers that look at the same time do not all try to claim the same unit.
    "pick": """
        start_writing()
        local function first_unpicked(picked, waiting, first, last)
            for skipped = 0, math.huge do
                local found = redis.call(
                    'ZRANGEBYSCORE', waiting, first, last, 'WITHSCORES', 'LIMIT', skipped, 1)
                if not found[1] then return nil end
                if tonumber(redis.call('HGET', picked, found[1]) or 0) <= clock then
                    return found[1], tonumber(found[2])
                end
            end
        end
        for index, choice in ipairs(given.choices) do
            local best, best_order
            for _, lane in ipairs(choice.lanes) do
                local key, order = first_unpicked(choice.picked, unpack(lane))
                if key and (not best or order < best_order) then best, best_order = key, order end
            end
            if best then
                redis.call('HSET', choice.picked, best, text(clock + given.seconds))
                return {index - 1, best}
            end
        end
        return false
    """,
    # Lists a worker as live, and returns the notices that were left for it.
    "advertise": """
        start_writing()
        local beat = text(time) .. ' ' .. text(given.seconds) .. ' '
        redis.call('HSET', given.adverts, given.worker, beat .. given.advert)
        redis.call('ZADD', given.leases, text(clock + given.seconds), given.worker)
        if redis.call('HGET', given.members, given.worker) ~= given.member then
            redis.call('HSET', given.members, given.worker, given.member)
            redis.call('SET', given.version, given.new_version)
        end
        local notices = redis.call('LRANGE', given.notices, 0, -1)
        redis.call('DEL', given.notices)
        return notices
    """,
    "read_clock": "return {text(time), text(clock)}",
}


class Moment(NamedTuple):
    """One moment, in seconds since 1970 and on the clock of leases."""

    time: float
    clock: float

    def to_time(self, clock: float) -> float:
        return self.time + (clock - self.clock)

    def to_clock(self, time: float) -> float:
        return self.clock + (time - self.time)


class Scripts:
    """The scripts, on one connection."""

    def __init__(self, connection: RedisConnection, lease_seconds: float) -> None:
        self._call = connection.call
        self._silence_seconds = SILENCE_TICKS * tick_seconds(lease_seconds)
        self._scripts = {
            name: connection.client.register_script(READ_TIME + PRELUDE + body)
            for name, body in SCRIPTS.items()
        }

    def run(self, script: str, /, **given: Any) -> Any:
        """Runs a script, which finds the arguments in its table `given`."""
        if "commands" in given:
            # Lua would pass a large number on with an exponent.
            given["commands"] = [list(map(str, command)) for command in given["commands"]]
        arguments = json.dumps({"silence": self._silence_seconds, **given})
        return self._call(self._scripts[script], args=[arguments])

    def query(self, commands: Sequence[Command]) -> list[Any]:
        """Runs commands that only read, all at one moment, and returns their replies."""
        return list(self.run("query", commands=commands))

    def write(self, commands: Sequence[Command]) -> None:
        """Runs the commands atomically, even on a full Redis."""
        self.run("write", commands=commands)

    def now(self) -> Moment:
        return Moment(*map(float, self.run("read_clock")))


def digest_of(document: bytes) -> str:
    return hashlib.sha1(document, usedforsecurity=False).hexdigest()


def pairs_of(reply: Sequence[bytes]) -> dict[str, bytes]:
    """Reads a script's reply in which names and values alternate."""
    return {name.decode(): value for name, value in zip(reply[::2], reply[1::2], strict=True)}
