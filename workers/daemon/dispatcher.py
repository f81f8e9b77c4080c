"""Keeps a few Celery messages in each queue whose workers have units waiting.

A message names no unit. The worker that it wakes takes the best unit from the ledger, wakes further
workers if more are waiting, and goes on until none is left. So a queue never holds a pile, order
and priority are the ledger's alone, and a lost message is made up for at the next tick.
"""

import logging
from collections import Counter

from celery import Celery
from kombu.exceptions import OperationalError
from redis import RedisError

from rollq.schemas.job import Stage
from rollq.workers.daemon.celery_app import queue_for, task_name
from rollq.workers.ledger.redis_connection import REDIS_FULL, is_redis_full
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.plan import control
from rollq.workers.plan.listings import Listing

logger = logging.getLogger(__name__)

# Each worker that is woken wakes up to this many more.
MESSAGES_A_QUEUE = 2
# How often a message is passed on by workers that will not do the units that wait.
PASSES = 8


class Dispatcher:
    """The part of a worker that wakes workers for the units that wait."""

    def __init__(self, ledger: RedisLedger, app: Celery) -> None:
        self._ledger = ledger
        self._app = app

    def dispatch(self, job: Listing) -> None:
        """Tops up the queues of the job's waiting units."""
        waiting = self._waiting(job)
        if not waiting:
            return
        lengths = self._ledger.board.count_messages([queue for _stage, queue in waiting])
        for (stage, queue), length in zip(waiting, lengths, strict=True):
            for _ in range(min(waiting[stage, queue], MESSAGES_A_QUEUE) - length):
                self._send(job.id, stage, queue, PASSES)

    def pass_on(self, job: Listing, stage: Stage, passes: int) -> None:
        """Gives a message that this worker had no use for to the next, if units still wait."""
        for waiting_stage, queue in self._waiting(job):
            if waiting_stage == stage and passes > 0:
                self._send(job.id, stage, queue, passes - 1)

    def _waiting(self, job: Listing) -> Counter[tuple[Stage, str]]:
        """Counts the job's waiting units, by stage and queue."""
        waiting: Counter[tuple[Stage, str]] = Counter()
        if job.openings:
            lanes = [opening.lane for opening in job.openings]
            counts = self._ledger.board.count_waiting(job.id, lanes)
            for opening, count in zip(job.openings, counts, strict=True):
                # The queue of a holder that has gone would stay for ever.
                if count and not (opening.holder_only and job.wants_holder):
                    waiting[job.served_as(opening.lane.stage), queue_for(job, opening)] += count
        return waiting

    def _send(self, job_id: str, stage: Stage, queue: str, passes: int) -> None:
        try:
            self._app.send_task(task_name(stage), [job_id], {"passes": passes}, queue=queue)
        except (OperationalError, RedisError) as error:
            if is_redis_full(error):
                fault = f"{REDIS_FULL} Then run `rollq resume {job_id}`."
                self._ledger.change(job_id, control.pause, fault)
            else:
                logger.warning("A message was not sent, and will be sent again: %s", error)
