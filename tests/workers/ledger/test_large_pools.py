"""What the ledger in Redis does with many workers, many batches and a clock that is set."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.plan import claiming, control
from rollq.workers.plan.adverts import Member
from rollq.workers.plan.planner import ready_units
from rollq.workers.plan.scheduling import choices
from rollq.workers.plan.units import Unit
from tests.workers.ledger.clocked import ClockedRedis
from tests.workers.plan.states import RUNTIME, commit, started

SAMPLER = Member(worker="sampler", stages=["generate", "reward", "logprob"])


def run_a_unit(ledger, fence):
    """Picks, claims, renews and commits a unit as a worker does, and returns it."""
    wanted = choices(SAMPLER, [ledger.board.listing("j")], may_run=lambda *_: True)
    picked = ledger.board.pick(wanted)
    if picked is None:
        return None
    _job_id, unit = picked
    if not ledger.change("j", claiming.claim, unit, SAMPLER.worker, fence):
        return None
    assert ledger.renew_claim("j", unit, fence, 10)
    assert ledger.renew_optimiser("j", "w", 10)
    assert ledger.change("j", commit, unit, fence)
    return unit


def test_workers_that_commit_at_once_do_each_unit_once_and_the_update_follows(redis_url):
    ledger = RedisLedger(redis_url)
    ledger.create(started(batches=24))

    def work(worker):
        own_ledger = RedisLedger(redis_url)
        done = []
        while unit := run_a_unit(own_ledger, f"{worker}-{len(done)}"):
            done.append(unit)
        return done

    with ThreadPoolExecutor(8) as threads:
        done = [unit for units in threads.map(work, range(8)) for unit in units]
    assert sorted(done) == sorted(Unit(s, 1, b) for s in SAMPLER.stages for b in range(24))
    ledger.change("j", claiming.notice_lapses)
    assert ready_units(ledger.read("j")) == [Unit("update", 1)]


def test_a_unit_moves_as_many_bytes_in_a_large_step_as_in_a_small_and_no_document(redis_url):
    raw = redis.from_url(redis_url)

    def traffic():
        stats = raw.info("stats")
        return stats["total_net_input_bytes"] + stats["total_net_output_bytes"]

    def bytes_of_twelve_units(batches):
        raw.flushall()
        ledger = RedisLedger(redis_url)
        ledger.create(started(batches=batches))
        run_a_unit(ledger, "first")  # It loads the scripts.
        document = raw.get("rollq:job:j")
        before = traffic()
        assert all(run_a_unit(ledger, str(number)) for number in range(12))
        moved = traffic() - before
        assert raw.get("rollq:job:j") == document
        return moved

    assert bytes_of_twelve_units(1024) == pytest.approx(bytes_of_twelve_units(16), rel=0.02)


@pytest.mark.parametrize("jump", [-3600, 3600])
def test_a_lease_lasts_its_time_though_the_clock_is_set(redis_url, monkeypatch, jump):
    clocked = ClockedRedis(redis_url, monkeypatch)
    ledger = clocked.ledger
    unit = Unit("generate", 1)
    ledger.create(started())
    assert ledger.change("j", claiming.claim, unit, "w", "first")
    taken = []
    for second in range(12):
        clocked.set_time(jump + second)
        is_holder = ledger.change("j", control.take_optimiser, "v", RUNTIME)
        taken.append((is_holder, ledger.change("j", claiming.claim, unit, "v", "second")))
    assert taken == 10 * [(False, False)] + 2 * [(True, True)]
