"""Sends a Celery message for each unit that needs one."""

import functools
import logging

from celery import Celery
from kombu.exceptions import OperationalError
from redis import RedisError

from rollq.workers.daemon.celery_app import queue_for, task_name
from rollq.workers.ledger.redis_connection import REDIS_FULL, is_redis_full
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.plan import control, dispatching
from rollq.workers.plan.dispatching import Dispatch, Overdue
from rollq.workers.plan.leases import tick_seconds

logger = logging.getLogger(__name__)

# A message that no worker has acted on counts as lost after this long, if its queue is empty.
LOST_TICKS = 3
# In a queue that is not empty it may just be waiting for its turn, so it is given longer.
LOST_IN_BUSY_QUEUE_SECONDS = 60.0


class Dispatcher:
    """The part of a worker that wakes workers for the units that are ready."""

    def __init__(self, ledger: RedisLedger, app: Celery, lease_seconds: float) -> None:
        self._ledger = ledger
        self._app = app
        self._overdue_seconds = LOST_TICKS * tick_seconds(lease_seconds)

    def dispatch(self, job_id: str) -> None:
        """Sends a message for each of the job's units that is new, or whose last one is lost."""
        ledger = self._ledger
        try:
            first = ledger.change(job_id, dispatching.dispatch, self._overdue_seconds)
            try:
                # Before anything is sent, which would make an empty queue look busy.
                lost = self._lost_messages(first)
            finally:
                self._send(first)  # The ledger already counts these as sent.
            if lost:
                self._send(ledger.change(job_id, dispatching.dispatch_again, lost))
        except (OperationalError, RedisError) as error:
            if is_redis_full(error):
                fault = f"{REDIS_FULL} Then run `rollq resume {job_id}`."
                ledger.change(job_id, control.pause, fault)
            else:
                logger.warning("A message was not sent, and will be sent again: %s", error)

    def _lost_messages(self, outcome: Dispatch) -> list[Overdue]:
        """Returns those of the overdue messages that no worker can be expected to take."""
        # Redis is asked each thing at most once, and only if the answer matters.
        queue_length = functools.cache(self._ledger.queue_length)
        live_workers = functools.cache(self._ledger.live_workers)

        def is_lost(message: Overdue) -> bool:
            if queue_length(queue_for(outcome.state, message.unit)) == 0:
                return True
            if message.age_seconds < LOST_IN_BUSY_QUEUE_SECONDS:
                return False
            stage = message.unit.stage
            return any(worker.serves(outcome.state, stage) for worker in live_workers())

        return [message for message in outcome.overdue if is_lost(message)]

    def _send(self, outcome: Dispatch) -> None:
        for unit in outcome.due:
            arguments = outcome.state.id, unit.step, unit.batch, unit.kind
            queue = queue_for(outcome.state, unit)
            self._app.send_task(task_name(unit.stage), arguments, queue=queue)
