"""What a worker does when a message wakes it: it runs the best units until none is left for it."""

import logging
from collections.abc import Callable

from rollq.schemas.job import Stage
from rollq.workers.daemon.dispatcher import Dispatcher
from rollq.workers.execution.claims import Interrupted
from rollq.workers.execution.runner import Runner
from rollq.workers.ledger.ledger import UnknownJob
from rollq.workers.ledger.redis_keys import OPEN
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.plan import scheduling
from rollq.workers.plan.adverts import Advert
from rollq.workers.plan.units import Unit

logger = logging.getLogger(__name__)


class Shift:
    """The loop of a worker's main thread. `between_units` runs before each unit and after it."""

    def __init__(
        self,
        ledger: RedisLedger,
        dispatcher: Dispatcher,
        runner: Runner,
        advert: Advert,
        between_units: Callable[[], None],
    ) -> None:
        self._board = ledger.board
        self._dispatcher = dispatcher
        self._runner = runner
        self._advert = advert
        self._between_units = between_units

    def on_message(self, job_id: str, stage: Stage, passes: int) -> None:
        """Works until no unit waits for this worker. If none did, it may pass the message on."""
        is_waiting = stage in self._advert.aside or not self._runner.standing.may_run(job_id, stage)
        is_declined = self._runner.is_leaving or is_waiting
        job = self._board.listing(job_id) if is_declined else None
        if job:
            self._dispatcher.pass_on(job, stage, passes)
        while not self._runner.is_leaving:
            jobs = list(self._board.listings(OPEN))
            choices = scheduling.choices(self._advert, jobs, self._runner.standing.may_run)
            picked = self._board.pick(choices)
            if picked is None:
                return
            picked_job, _unit = picked
            if job_id != picked_job:
                # That job's units have lost their message to this one.
                self._runner.peers.wake(job_id)
                job_id = picked_job
            self._run(*picked)

    def _run(self, job_id: str, unit: Unit) -> None:
        runner = self._runner
        try:
            self._between_units()
            runner.run(job_id, unit)
        except Interrupted:
            logger.info("%s %s was stopped.", job_id, unit.key)
            if not runner.is_leaving:
                # Its engine or reward process may still be at the work.
                with runner.busy:
                    runner.jobs.free(lambda other: other == job_id)
        except UnknownJob:
            logger.info("Dropped a unit of %s, which is not in the ledger.", job_id)
        finally:
            self._between_units()
        runner.peers.wake(job_id)
