"""Which errors of Redis are waited out, and what the others become."""

import time
from unittest.mock import Mock

import pytest
import redis

from rollq.workers.execution.claims import Interrupted
from rollq.workers.faults import NoRoom, Outage
from rollq.workers.ledger.redis_connection import RedisConnection


@pytest.fixture
def waits(monkeypatch):
    """The sleeps that have been asked for, none of which took any time."""
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    monkeypatch.setattr(redis.Redis, "from_pool", Mock())
    return seconds


def test_an_outage_is_waited_out_however_long_and_mentioned_once(waits, caplog):
    connection = RedisConnection("unix:///unused", keep_waiting=lambda: True)
    errors = [redis.ConnectionError("gone"), redis.ResponseError("MISCONF")] * 500
    assert connection.call(Mock(side_effect=[*errors, "answer"])) == "answer"
    assert waits == [0.5] * 1000
    assert caplog.messages == ["Redis does not answer, waiting for it: gone"]


def test_an_outage_is_raised_once_the_caller_stops_waiting(waits):
    connection = RedisConnection("unix:///unused", keep_waiting=lambda: len(waits) < 2)
    with pytest.raises(Outage, match="Redis does not answer: gone"):
        connection.call(Mock(side_effect=redis.TimeoutError("gone")))
    assert len(waits) == 2


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (redis.ResponseError("not allowed when used memory > 'maxmemory'"), NoRoom),
        (redis.AuthenticationError("wrong password"), redis.AuthenticationError),
        (ValueError("MISCONF"), ValueError),
        (Interrupted(), Interrupted),
    ],
)
def test_any_other_error_is_raised_at_once(waits, error, raised):
    connection = RedisConnection("unix:///unused", keep_waiting=lambda: True)
    with pytest.raises(raised):
        connection.call(Mock(side_effect=error))
    assert waits == []
