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
from typing import Any

from celery import signals as celery_signals
from celery.worker import state as celery_state

from rollq.pipeline.engines.choice import default_engine
from rollq.pipeline.system.allocators import imports_are_done
from rollq.pipeline.system.packages import package_versions
from rollq.pipeline.system.sandbox.availability import SANDBOX, bubblewrap_problem
from rollq.pipeline.system.vllm_setup import has_vllm
from rollq.pipeline.training.ranks.nodes import Nodes
from rollq.schemas.findings import Finding
from rollq.schemas.given import THIS_PYTHON
from rollq.schemas.job import Stage
from rollq.workers.background import Repeating
from rollq.workers.daemon.catching_up import CatchingUp
from rollq.workers.daemon.celery_app import create_app, queues_of
from rollq.workers.daemon.chores import Chores
from rollq.workers.daemon.dispatcher import Dispatcher
from rollq.workers.daemon.gpu_health import examine_at_start, gpu_failure
from rollq.workers.daemon.pool_peers import PoolPeers
from rollq.workers.daemon.shift import Shift
from rollq.workers.daemon.watchdog import Watchdog
from rollq.workers.execution.claims import Interrupted
from rollq.workers.execution.loaded_job import Ranks
from rollq.workers.execution.loaded_jobs import LoadedJobs
from rollq.workers.execution.runner import Runner
from rollq.workers.faults import Outage
from rollq.workers.ledger.ledger import UnknownJob
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.lifecycle.archive import archive
from rollq.workers.plan import control
from rollq.workers.plan.adverts import Advert, Drain, Notice
from rollq.workers.plan.leases import tick_seconds
from rollq.workers.plan.units import Unit
from rollq.workers.settings import Settings
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.scratch import scratch_folder
from rollq.workers.store.store import Store
from rollq.workers.tracking.outbox import Outbox

logger = logging.getLogger(__name__)

PREFETCH_SECONDS = 0.25
HEALTH_SECONDS = 1.0
# How long a leaving worker waits for each of its threads.
THREAD_STOP_SECONDS = 2
EXIT_BROKEN_GPU = 1


class Worker:
    """A worker process. Its main thread runs units, and other threads do its leases and chores."""

    def __init__(
        self, settings: Settings, stages: Sequence[Stage], threads: int | None, nodes: Nodes
    ) -> None:
        redis_url = settings.require_redis_url()
        lease_seconds = settings.lease_seconds
        store = Store(settings.store_url)
        advert = _first_advert(stages, nodes, store)
        ledger = RedisLedger(redis_url, lambda: not advert.is_leaving, lease_seconds)
        jobs = LoadedJobs(store, runs_policy=advert.runs_policy, ranks=_ranks_on(nodes))
        self._ledger = ledger
        self._store = store
        self._advert = advert
        self._gpu_is_broken = False
        self._app = create_app(redis_url, lambda *message: self._shift.on_message(*message))
        dispatcher = Dispatcher(ledger, self._app)
        self._runner = Runner(
            ledger,
            store,
            advert.worker,
            jobs,
            peers=PoolPeers(ledger, dispatcher, advert),
            lease_seconds=lease_seconds,
            is_broken=functools.partial(self._leave_if_gpu_is_broken, unit_failed=True),
        )
        self._watchdog = Watchdog(ledger, self._runner)
        self._shift: Shift = Shift(ledger, dispatcher, self._runner, advert, self._between_units)
        self._outbox = Outbox(ledger, store, settings, advert.worker)
        self._chores = Chores(ledger, store, self._runner, advert, self._outbox)
        if advert.runs_policy:
            # Before any lease is taken: a long import starves the thread that renews them.
            from rollq.pipeline.models.devices import use_threads

            use_threads(threads)
            advert.default_engine = default_engine()
        else:
            # While the others start, and not when it would take a core from the first step.
            self._outbox.warm_up()
        imports_are_done()

    def serve(self, idle_seconds: float | None = None, health_file: Path | None = None) -> int:
        """Runs units until a signal, or until `idle_seconds` pass with no job to run.

        It then hands back the job that it holds, and returns an exit status.
        """
        name = self._advert.worker
        consumer = self._create_consumer()
        # Before the pool hears of this worker, which from then on may have a job to hand back.
        self._handle_signals()
        logger.info("Worker %s serves %s.", name, ", ".join(self._advert.stages))
        tick = tick_seconds(self._runner.lease_seconds)
        # A thread each, so that neither a slow store nor a slow MLflow delays a lease.
        heartbeat = Repeating(lambda: self._beat(idle_seconds), tick)
        chores = [
            Repeating(self._chores.plan, tick),
            Repeating(self._chores.archive, tick),
            Repeating(self._chores.look_at_sources, tick),
            Repeating(CatchingUp(self._ledger, self._store, self._runner.lease_seconds).look, tick),
            Repeating(self._chores.log, tick),
            Repeating(self._chores.prefetch, PREFETCH_SECONDS),
            Repeating(self._chores.measure, tick),
        ]
        if health_file:
            Repeating(lambda: self._show_health(health_file), HEALTH_SECONDS)
        try:
            consumer.start()
        finally:
            self._refuse_new_work()
            with contextlib.suppress(Outage, UnknownJob, Interrupted):
                for chore in chores:
                    chore.stop(wait_seconds=THREAD_STOP_SECONDS)
                self._outbox.close(THREAD_STOP_SECONDS)
                self._hand_back_job()
                heartbeat.stop(wait_seconds=THREAD_STOP_SECONDS)
                self._ledger.roster.withdraw(name)
            self._runner.jobs.free(lambda job_id: True)
        return EXIT_BROKEN_GPU if self._gpu_is_broken else int(consumer.exitcode or 0)

    def _create_consumer(self) -> Any:
        """Returns Celery's worker, set to take the messages of this worker's stages."""
        name = self._advert.worker
        self._watchdog.handle_signal()
        # Celery sets handlers as it starts. They would let any unit run to its end, for which
        # there may be no time.
        celery_signals.worker_ready.connect(self._handle_signals)
        return self._app.Worker(
            hostname=f"rollq@{name}",
            queues=queues_of(self._advert),
            # Prefork forbids child processes, and threads forbid signal handlers.
            pool="solo",
            concurrency=1,
            without_mingle=True,
            without_gossip=True,
            without_heartbeat=True,
            quiet=True,
            loglevel="WARNING",
        )

    def _between_units(self) -> None:
        """Frees what is not needed any more, and makes sure of the GPU."""
        with self._runner.busy:
            self._chores.tidy()
        self._leave_if_gpu_is_broken(unit_failed=False)

    def _leave_if_gpu_is_broken(self, *, unit_failed: bool) -> bool:
        """Returns whether the GPU has failed. The worker then exits, as it would fail any unit."""
        if self._gpu_is_broken:
            return True
        failure = gpu_failure(self._advert.gpu_findings, after_failed_unit=unit_failed)
        if failure:
            logger.error("This worker exits, as it cannot use its GPU any more: %s", failure)
            self._gpu_is_broken = True
            self._leave()
        return self._gpu_is_broken

    def _beat(self, idle_seconds: float | None) -> None:
        """Renews the worker's leases and its advert, and leaves if it has idled for too long."""
        runner = self._runner
        advert = self._advert
        self._watchdog.look()
        claims = runner.claims
        claim = claims[0] if claims else runner.publishing
        advert.held_job = runner.held_job
        advert.loaded_jobs = runner.jobs.ids
        advert.unit = f"{claim.job_id} {claim.unit.key}" if claim else None
        advert.sick = runner.standing.sick
        advert.aside = runner.standing.aside
        for notice in self._ledger.roster.advertise(advert):
            self._heed(notice)
        idle_for = self._chores.idle_seconds
        has_idled_too_long = idle_seconds is not None and idle_for > idle_seconds
        if has_idled_too_long and not claim and not runner.is_leaving:
            logger.info("No job for %.0f s, so this worker exits.", idle_for)
            self._leave()

    def _heed(self, notice: Notice) -> None:
        if isinstance(notice, Drain):
            logger.info("This worker is drained: it finishes its unit and exits.")
            self._leave()
            return
        self._runner.standing.heed(notice)

    def _show_health(self, health_file: Path) -> None:
        """Touches the file unless the worker is sick.

        It goes on through an outage and a last checkpoint, which a restart would not help.
        """
        if not self._runner.standing.sick:
            health_file.touch()

    def _handle_signals(self, **unused: object) -> None:
        """Has SIGTERM and SIGINT make the worker leave."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: object) -> None:
        """Starts to leave and interrupts the running unit. A second Ctrl-C exits at once."""
        if self._runner.is_leaving and number == signal.SIGINT:
            os._exit(130)
        self._leave()
        # A unit of the optimiser's is finished, since stopping one would cost the checkpoint.
        for claim in self._runner.claims:
            if claim.is_computing and not claim.is_served_as_update:
                claim.is_computing = False
                raise Interrupted

    def _leave(self) -> None:
        """Has the consumer stop after its present message."""
        self._refuse_new_work()
        celery_state.should_stop = 0

    def _refuse_new_work(self) -> None:
        self._runner.is_leaving = True
        self._advert.is_leaving = True
        self._chores.takes_jobs = False

    def _hand_back_job(self) -> None:
        """Releases the held job, after a checkpoint if the optimiser here is current and sound."""
        runner = self._runner
        ledger = self._ledger
        job_id = runner.held_job
        if job_id is None:
            return
        step = ledger.read(job_id).step
        loaded = runner.jobs.get(job_id)
        if loaded and loaded.optimiser.is_trained_to(step) and not self._gpu_is_broken:
            loaded.optimiser.finish_publishing()
            logger.info("Writing a checkpoint of %s at step %d.", job_id, step)
            ledger.change(job_id, control.yield_optimiser, runner.worker, "it was told to stop")
            runner.run(job_id, Unit("update", step, kind="checkpoint"))
        ledger.change(job_id, control.release_optimiser, runner.worker)
        archive(ledger, JobStore(self._store, job_id), job_id)


def _first_advert(stages: Sequence[Stage], nodes: Nodes, store: Store) -> Advert:
    """Returns the advert of a worker that has just started, under a new name."""
    host = socket.gethostname()
    findings = examine_at_start()
    return Advert(
        worker=f"{host}-{secrets.token_hex(4)}",
        stages=list(stages),
        host=host,
        pid=os.getpid(),
        ranks=nodes.size,
        offers=_offers(findings, stages),
        versions=package_versions(),
        gpu_findings=findings,
        store_id=store.identity(),
    )


def _offers(findings: Sequence[Finding], stages: Sequence[Stage]) -> list[str]:
    """Returns what this worker has of all that a job's stage may require, unless it was faulty."""
    installed = ["vllm"] if has_vllm() else []
    installed.append(THIS_PYTHON)
    if {"generate", "reward"} & set(stages):
        problem = bubblewrap_problem()
        if problem:
            logger.info("This worker runs no code of a model's, as %s", problem)
        else:
            installed.append(SANDBOX)
    faulty = {finding.part for finding in findings if finding.level == "problem"}
    return [name for name in installed if name not in faulty]


def _ranks_on(nodes: Nodes) -> Ranks | None:
    """Returns what makes a job's trainer on these nodes, or None for a worker of one rank."""
    if nodes.size == 1:
        return None
    from rollq.pipeline.training.ranks.group import RankGroup
    from rollq.pipeline.training.ranks.launch import check_devices, listen

    check_devices(nodes)
    return functools.partial(RankGroup, listen(nodes), nodes, scratch_folder=scratch_folder)
