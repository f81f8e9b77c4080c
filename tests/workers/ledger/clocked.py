"""Both ledgers with a clock that the test sets, and ways to compare what they hold."""

import redis

from rollq.workers.ledger import redis_scripts
from rollq.workers.ledger.memory_ledger import MemoryLedger
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.plan.leases import WITHOUT_EXPIRY
from rollq.workers.plan.units import Units


class ClockedMemory:
    is_shared = False

    def __init__(self):
        self._time = 0.0
        self.ledger = MemoryLedger(lambda: self._time)

    def reset(self):
        self._time = 0.0
        self.ledger.__init__(lambda: self._time)

    def set_time(self, time):
        self._time = time

    def batches(self):
        return set(self.ledger._batches)


class ClockedRedis:
    """A real Redis, whose scripts read the time from a key."""

    is_shared = True

    def __init__(self, url, monkeypatch, **options):
        read_time = "local time = tonumber(redis.call('GET', 'test:time') or 0)"
        monkeypatch.setattr(redis_scripts, "READ_TIME", read_time)
        self.raw = redis.from_url(url)
        self.ledger = RedisLedger(url, **options)

    def reset(self):
        self.raw.flushall()

    def set_time(self, time):
        self.raw.set("test:time", time)

    def batches(self):
        return {key.decode().rpartition(":")[2] for key in self.raw.keys("rollq:job:j:batch:*")}


def snapshot(ledger, job_id="j"):
    """Returns a job's state with all its units, and the spans of this step, in memory."""
    state = ledger.read(job_id)
    units = Units()
    units.update(state.units)
    for span in state.spans:
        units.add_span(state.step + 1, span)
    state.units = units
    return state


def contents(state):
    """Returns all of a state as plain values. The ends of leases are rounded."""
    leases = {unit: entry.lease for unit, entry in state.units.items()} | {"holder": state.holder}
    return (
        state.model_dump(context=WITHOUT_EXPIRY),
        {unit: entry.model_dump(context=WITHOUT_EXPIRY) for unit, entry in state.units.items()},
        {name: round(lease.expires, 3) for name, lease in leases.items() if lease},
        set(state.spans),
    )
