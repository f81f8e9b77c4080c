"""Sends a Celery message for each unit that needs one."""

import functools
import logging

from celery import Celery
from kombu.exceptions import OperationalError
from redis import RedisError

from rollq.workers.daemon.celery_app import queue_for, task_name
from rollq.workers.ledger.redis_connection import REDIS_FULL, is_redis_full
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.plan import control, transitions
from rollq.workers.plan.state import JobState, Unit

logger = logging.getLogger(__name__)

# A message is taken for lost after the first time if its queue is empty, else after the second.
LOST_TICKS = 3
LOST_IN_BUSY_QUEUE_SECONDS = 60.0


def dispatch(ledger: RedisLedger, app: Celery, job_id: str, tick: float) -> None:
    # Asked once, as a change that takes long is likelier to be done again.
    queue_length, workers = (
        functools.cache(ledger.queue_length),
        functools.cache(ledger.live_workers),
    )

    def due(state: JobState, now: float) -> list[tuple[Unit, str]]:
        def is_lost(unit: Unit, age: float) -> bool:
            if age < LOST_TICKS * tick:
                return False
            return queue_length(queue_for(state, unit)) == 0 or (
                age >= LOST_IN_BUSY_QUEUE_SECONDS
                and any(other.serves(state, unit.stage) for other in workers())
            )

        return [
            (unit, queue_for(state, unit)) for unit in transitions.dispatch(state, now, is_lost)
        ]

    try:
        for unit, queue in ledger.change(job_id, due):
            app.send_task(task_name(unit.stage), (job_id, *unit[1:]), queue=queue)
    except (OperationalError, RedisError) as error:
        if is_redis_full(error):
            ledger.change(job_id, control.pause, f"{REDIS_FULL} Then run `rollq resume {job_id}`.")
        else:
            logger.warning("A message was not sent, and will be sent again: %s", error)
