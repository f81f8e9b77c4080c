"""The worker daemon: a Celery consumer that runs units, from its start to its leaving."""

import contextlib
import functools
import logging
import os
import secrets
import signal
import socket
from collections.abc import Sequence
from pathlib import Path

from celery import signals as celery_signals
from celery.worker import state as celery_state

from rollq.pipeline.engines.choice import default_engine
from rollq.pipeline.system.allocators import imports_are_done
from rollq.pipeline.system.packages import package_versions
from rollq.pipeline.system.vllm_setup import has_vllm
from rollq.pipeline.training.ranks.nodes import Nodes
from rollq.schemas.job import Stage
from rollq.schemas.metrics import LOADING_STAGES
from rollq.workers.background import Repeating
from rollq.workers.daemon.celery_app import create_app, queue_name
from rollq.workers.daemon.chores import Chores
from rollq.workers.daemon.dispatcher import dispatch
from rollq.workers.daemon.watchdog import Watchdog
from rollq.workers.execution.claims import Interrupted
from rollq.workers.execution.job_work import Ranks
from rollq.workers.execution.loaded_jobs import LoadedJobs
from rollq.workers.execution.runner import Runner
from rollq.workers.faults import Outage
from rollq.workers.ledger.ledger import UnknownJob
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.lifecycle.archive import archive
from rollq.workers.plan import control
from rollq.workers.plan.adverts import Advert
from rollq.workers.plan.leases import tick_seconds
from rollq.workers.plan.state import JobState, Unit
from rollq.workers.settings import Settings
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from rollq.workers.tracking.outbox import Outbox

logger = logging.getLogger(__name__)


class Worker:
    def __init__(
        self, settings: Settings, stages: Sequence[Stage], threads: int | None, nodes: Nodes
    ) -> None:
        redis_url, host = settings.require_redis_url(), socket.gethostname()
        self._ledger = RedisLedger(redis_url, keep_waiting=lambda: not self._runner.is_leaving)
        self._store = Store(settings.store_url)
        self._advert = advert = Advert(
            worker=f"{host}-{secrets.token_hex(4)}",
            stages=list(stages),
            host=host,
            pid=os.getpid(),
            ranks=nodes.size,
            has_vllm=has_vllm(),
            versions=package_versions(),
            store_id=self._store.identity(),
        )
        jobs = LoadedJobs(self._store, advert.runs_policy, _ranks_on(nodes))
        self._runner = Runner(
            self._ledger,
            self._store,
            advert.worker,
            jobs,
            peers=self,
            lease_seconds=settings.lease_seconds,
        )
        self._tick = tick_seconds(settings.lease_seconds)
        self._watchdog = Watchdog(self._ledger, self._runner)
        self._app = create_app(redis_url, self._run_unit)
        outbox = Outbox(self._ledger, self._store, settings, advert.worker)
        self._chores = Chores(self._ledger, self._store, self._app, self._runner, advert, outbox)
        if advert.runs_policy:
            # Before any lease is taken: a long import starves the thread that renews them.
            from rollq.pipeline.models.loading import use_threads

            use_threads(threads)
            advert.default_engine = default_engine()
        else:
            # Now, while the others start, and not when it would take a core from the first step.
            outbox.warm_up()
        imports_are_done()

    def serve(self, idle_seconds: float | None = None, health_file: Path | None = None) -> int:
        """Returns an exit status after a signal, or after so long without any job to run."""
        name, stages = self._advert.worker, self._advert.stages
        queues = {queue_name(s, name, vllm) for s in stages for vllm in (False, has_vllm())}
        consumer = self._app.Worker(
            hostname=f"rollq@{name}",
            queues=sorted(queues),
            # Prefork forbids child processes, and threads forbid signal handlers.
            pool="solo",
            concurrency=1,
            without_mingle=True,
            without_gossip=True,
            without_heartbeat=True,
            quiet=True,
            loglevel="WARNING",
        )
        celery_signals.worker_ready.connect(self._replace_signal_handlers)
        logger.info("Worker %s serves %s.", name, ", ".join(stages))
        # A thread each, so that neither a slow store nor a slow MLflow delays a lease.
        leases = Repeating(lambda: self._renew(idle_seconds), self._tick)
        chores = [
            Repeating(self._chores.plan, self._tick),
            Repeating(self._chores.archive, self._tick),
            Repeating(self._chores.log, self._tick),
            Repeating(self._chores.prefetch, 0.25),
            Repeating(self._chores.measure, self._tick),
        ]
        if health_file:
            # It goes on through an outage and a last checkpoint, which a restart would not help.
            Repeating(health_file.touch, 1.0)
        try:
            consumer.start()
        finally:
            self._runner.is_leaving, self._chores.takes_jobs = True, False
            with contextlib.suppress(Outage, UnknownJob, Interrupted):
                for chore in chores:
                    chore.stop(wait_seconds=2)
                self._hand_back_job()
                leases.stop(wait_seconds=2)
                self._ledger.withdraw(name)
            self._runner.jobs.free(lambda job_id: True)
        return int(consumer.exitcode or 0)

    def wake(self, job_id: str) -> None:
        dispatch(self._ledger, self._app, job_id, self._tick)

    def unshared_stages(self, state: JobState) -> list[Stage]:
        advert = self._advert
        others = [other for other in self._ledger.live_workers() if other.worker != advert.worker]
        return [
            stage
            for stage in LOADING_STAGES
            if advert.ranks == 1
            and stage in advert.stages
            and stage not in state.vllm_stages
            and not any(other.serves(state, stage) for other in others)
        ]

    def _run_unit(self, job_id: str, unit: Unit) -> None:
        if self._runner.is_leaving:
            return
        runner = self._runner
        with runner.busy:
            self._chores.tidy()
        try:
            try:
                runner.run(job_id, unit)
            except Interrupted:
                logger.info("%s %s was stopped.", job_id, unit.key)
                if not self._runner.is_leaving:
                    # Its engine or reward process may still be at the work.
                    with runner.busy:
                        runner.jobs.free(lambda other: other == job_id)
            self.wake(job_id)
        except UnknownJob:
            logger.info("Dropped a message for %s, which is not in the ledger.", job_id)

    def _renew(self, idle_seconds: float | None) -> None:
        runner, advert = self._runner, self._advert
        self._watchdog.look()
        claim = next(iter(runner.claims), runner.publishing)
        advert.held_job, advert.loaded_jobs = runner.held_job, runner.jobs.ids
        advert.unit = f"{claim.job_id} {claim.unit.key}" if claim else None
        self._ledger.advertise(advert, runner.lease_seconds)
        idle = self._chores.idle_seconds
        if (
            idle_seconds is not None
            and idle > idle_seconds
            and not (claim or self._runner.is_leaving)
        ):
            logger.info("No job for %.0f s, so this worker exits.", idle)
            self._leave()

    def _replace_signal_handlers(self, **unused: object) -> None:
        """Celery's would let any unit run to its end, for which there may be no time."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: object) -> None:
        if self._runner.is_leaving and number == signal.SIGINT:
            os._exit(130)
        self._leave()
        # An update is finished, since half of one cannot be checkpointed.
        for claim in self._runner.claims:
            if claim.is_computing and claim.unit.stage != "update":
                claim.is_computing = False
                raise Interrupted

    def _leave(self) -> None:
        self._runner.is_leaving, self._chores.takes_jobs = True, False
        celery_state.should_stop = 0

    def _hand_back_job(self) -> None:
        runner, ledger = self._runner, self._ledger
        if (job_id := runner.held_job) is None:
            return
        step = ledger.read(job_id).step
        if (work := runner.jobs.get(job_id)) and work.is_trained_to(step):
            work.finish_publishing()
            logger.info("Writing a checkpoint of %s at step %d.", job_id, step)
            ledger.change(job_id, control.yield_optimiser, runner.worker, "it was told to stop")
            runner.run(job_id, Unit("update", step, kind="checkpoint"))
        ledger.change(job_id, control.release_optimiser, runner.worker)
        archive(ledger, JobStore(self._store, job_id), job_id)


def _ranks_on(nodes: Nodes) -> Ranks | None:
    if nodes.size == 1:
        return None
    from rollq.pipeline.training.ranks.group import RankGroup
    from rollq.pipeline.training.ranks.launch import check_devices, listen

    check_devices(nodes)
    return functools.partial(RankGroup, listen(nodes), nodes)
