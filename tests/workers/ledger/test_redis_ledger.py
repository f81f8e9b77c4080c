import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from rollq.schemas.errors import InputError
from rollq.schemas.job import STAGES
from rollq.workers.ledger.redis_ledger import CHUNK_BYTES, RedisLedger
from rollq.workers.plan import claiming
from rollq.workers.plan.units import Unit
from tests.workers.plan.states import commit, started


def test_of_many_racing_claims_one_wins_each_unit(redis_url):
    ledger = RedisLedger(redis_url)
    ledger.create(started(batches=5))

    def claim(number):
        return ledger.change("j", claiming.claim, Unit("generate", 1, number % 5), "w", str(number))

    with ThreadPoolExecutor(16) as threads:
        winners = [number for number, won in enumerate(threads.map(claim, range(60))) if won]
    assert sorted(number % 5 for number in winners) == [0, 1, 2, 3, 4]
    assert {int(unit.lease.fence) for unit in ledger.read("j").units.values()} == set(winners)


def test_a_batch_is_chunked_kept_by_its_commit_and_dropped_after_use(redis_url):
    ledger = RedisLedger(redis_url)
    raw = redis.from_url(redis_url)
    key = "rollq:job:j:batch:g"
    ledger.create(started())
    payload = random.Random(0).randbytes(2 * CHUNK_BYTES + 5)
    ledger.write_batch("j", "g", payload)
    assert max(map(len, raw.hvals(key))) == CHUNK_BYTES
    assert raw.ttl(key) > 0
    for unit, fence in ((Unit(stage, 1), stage[0]) for stage in STAGES):
        assert ledger.read_batch("j", "g") == payload
        ledger.change("j", claiming.claim, unit, "w", fence)
        ledger.change("j", commit, unit, fence)
        assert raw.ttl(key) == (-2 if unit.stage == "update" else -1)
    assert ledger.read_batch("j", "g") is None


def test_a_redis_that_is_not_there_is_named_without_its_password(tmp_path):
    with pytest.raises(InputError, match="ROLLQ_REDIS_URL") as error:
        RedisLedger(f"unix://:secret@{tmp_path}/none.sock")
    assert "secret" not in str(error.value)
