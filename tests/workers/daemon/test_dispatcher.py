"""Which messages are sent, on a real Redis and with no worker."""

import pytest
import redis

from rollq.workers.daemon.celery_app import create_app
from rollq.workers.daemon.dispatcher import MESSAGES_A_QUEUE, Dispatcher
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.plan import claiming
from rollq.workers.plan.units import Unit
from tests.workers.plan.states import started


class Queues:
    def __init__(self, redis_url):
        self.ledger = RedisLedger(redis_url)
        self.raw = redis.from_url(redis_url)
        self.dispatcher = Dispatcher(self.ledger, create_app(redis_url, None))

    def dispatch(self):
        """Dispatches the job's units, and returns the length of each queue that has messages."""
        self.dispatcher.dispatch(self.ledger.board.listing("j"))
        return {name.decode(): self.raw.llen(name) for name in self.raw.keys("rollq.*")}


@pytest.fixture
def queues(redis_url):
    return Queues(redis_url)


def test_messages_never_pile_up_and_lost_ones_are_made_up_for(queues):
    queues.ledger.create(started(batches=100))
    for _ in range(5):
        assert queues.dispatch() == {"rollq.generate": MESSAGES_A_QUEUE}
    queues.raw.delete("rollq.generate")
    assert queues.dispatch() == {"rollq.generate": MESSAGES_A_QUEUE}


def test_only_a_unit_that_waits_gets_a_message(queues):
    queues.ledger.create(started())
    assert queues.dispatch() == {"rollq.generate": 1}
    queues.raw.delete("rollq.generate")
    queues.ledger.change("j", claiming.claim, Unit("generate", 1), "w", "a")
    assert queues.dispatch() == {}


def test_a_unit_wakes_only_workers_that_offer_what_it_requires(queues):
    queues.ledger.create(started(requires={"generate": ["vllm"]}))
    assert queues.dispatch() == {"rollq.generate.vllm": 1}


@pytest.mark.parametrize(("passes", "expected"), [(1, 1), (0, 0)])
def test_a_message_is_passed_on_only_so_often(queues, passes, expected):
    queues.ledger.create(started())
    queues.dispatcher.pass_on(queues.ledger.board.listing("j"), "generate", passes)
    assert queues.raw.llen("rollq.generate") == expected
