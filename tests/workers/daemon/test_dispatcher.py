"""When a message is sent again, on a real Redis and with no worker."""

import pytest
import redis

from rollq.workers.daemon.celery_app import create_app
from rollq.workers.daemon.dispatcher import Dispatcher
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.plan.adverts import Advert
from tests.workers.plan.states import started

QUEUE = "rollq.generate"


def age_messages(state, now, seconds):
    for entry in state.units.values():
        entry.dispatched_at = now - seconds


@pytest.mark.parametrize(
    ("age", "is_queue_empty", "is_served", "is_sent_again"),
    [
        (0, True, True, False),
        (4, True, False, True),
        (4, False, True, False),
        (61, False, False, False),
        (61, False, True, True),
    ],
)
def test_a_message_is_sent_again_only_if_no_worker_will_take_it(
    redis_url, age, is_queue_empty, is_served, is_sent_again
):
    ledger = RedisLedger(redis_url)
    ledger.create(started())
    dispatcher = Dispatcher(ledger, create_app(redis_url, None), lease_seconds=10)
    dispatcher.dispatch("j")
    assert ledger.queue_length(QUEUE) == 1
    if is_queue_empty:
        redis.from_url(redis_url).delete(QUEUE)
    if is_served:
        ledger.advertise(Advert(worker="w", stages=["generate"]))
    waiting = ledger.queue_length(QUEUE)
    ledger.change("j", age_messages, age)
    dispatcher.dispatch("j")
    assert ledger.queue_length(QUEUE) - waiting == (1 if is_sent_again else 0)
