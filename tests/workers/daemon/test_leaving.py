"""A worker that is told to stop as soon as the pool knows of it."""

import functools
import os
import signal

import pytest
from celery.signals import celeryd_after_setup

from rollq import Client
from tests.processes.forking import forked
from tests.processes.pool import EVERY_STAGE
from tests.processes.services import wait_until, worker_arguments


def signal_while_celery_starts(number):
    def send(**unused):
        wait_until(Client().workers)
        os.kill(os.getpid(), number)

    celeryd_after_setup.connect(send, weak=False)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_worker_that_is_still_starting_withdraws_and_exits_cleanly(empty_pool, number):
    pool = empty_pool
    # So long that the worker's advert cannot have lapsed by itself.
    environment = pool.environment | {"ROLLQ_LEASE_SECONDS": "600"}
    prepare = functools.partial(signal_while_celery_starts, number)
    arguments = worker_arguments(EVERY_STAGE)
    with forked(arguments, pool.log.name, environment, prepare=prepare) as worker:
        assert worker.wait(60) == 0
    assert pool.client.workers() == []
