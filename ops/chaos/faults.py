"""The faults of a chaos run. Each waits until it has struck, so none can pass by missing."""

import contextlib
import functools
import random
import signal
import subprocess
import threading
import time
from collections.abc import Callable

from kombu.exceptions import OperationalError

from ops.chaos.jobs import Jobs
from rollq.schemas.job import STAGES, Stage
from rollq.workers.daemon.celery_app import create_app, queues_of, task_name
from rollq.workers.plan.adverts import Advert
from tests.processes.ailing import ERRORS, AilingPool
from tests.processes.mlflow_proxy import AWAY, TOO_LARGE, MlflowProxy, Request
from tests.processes.sentinels import ReplicatedRedis
from tests.processes.services import fetch

# A fault that lasts is mended after this many others have come on top of it.
LASTS_FOR_FAULTS = 3
# How long a fault waits for a worker that is in the middle of a unit.
PATIENCE_SECONDS = 3

Mend = Callable[[], object]


class Faults:
    """Injects faults by name into a pool, its Redis and its MLflow."""

    def __init__(
        self,
        pool: AilingPool,
        servers: ReplicatedRedis,
        proxy: MlflowProxy,
        jobs: Jobs,
        chance: random.Random,
    ) -> None:
        self._pool = pool
        self._servers = servers
        self._proxy = proxy
        self._jobs = jobs
        self._chance = chance
        self._app = create_app(pool.redis_url, lambda job_id, stage, passes: None)
        self._count = 0
        # By the name of a fault that lasts: the count at which it is mended, and how.
        self._lasting: dict[str, tuple[int, Mend]] = {}
        # A fault that lasts returns what mends it.
        self._by_name: dict[str, Callable[[], Mend | None]] = {
            **{f"kill {stage}": functools.partial(self._kill, stage) for stage in STAGES},
            **{f"sick {stage}": functools.partial(self._sicken, stage) for stage in STAGES},
            "sigterm": functools.partial(self._kill, "update", signal.SIGTERM),
            "freeze": self._freeze,
            "kill redis": self._kill_redis,
            "failover": self._fail_over,
            "repeat messages": self._repeat_messages,
            "kill mlflow": self._kill_mlflow,
            "refuse artifacts": self._refuse_artifacts,
            "delete run": self._delete_run,
        }

    @property
    def names(self) -> list[str]:
        return list(self._by_name)

    def inject(self, name: str) -> None:
        self._count += 1
        for other, (due, _mend) in list(self._lasting.items()):
            if other == name or self._count > due:
                self._mend(other)
        mend = self._by_name[name]()
        if mend:
            self._lasting[name] = self._count + LASTS_FOR_FAULTS, mend

    def mend_all(self) -> None:
        for name in list(self._lasting):
            self._mend(name)

    def _mend(self, name: str) -> None:
        if name in self._lasting:
            _due, mend = self._lasting.pop(name)
            mend()

    def _kill(self, stage: Stage, number: int = signal.SIGKILL) -> None:
        self._victim(stage).send_signal(number)
        self._pool.start(stage)

    def _sicken(self, stage: Stage) -> Mend:
        """Makes a worker fail in every unit, and waits until it has stood aside."""
        pool = self._pool
        # If no able worker were left to disagree, its failure would be taken for the job's.
        self._mend("freeze")
        pool.wait_for_workers()
        self._jobs.run_until(lambda: not any(worker.aside for worker in self._workers(stage)))
        victim = self._victim(stage)
        pool.afflict(victim, self._chance.choice(list(ERRORS)))
        self._jobs.run_until(lambda: (worker := pool.advert_of(victim)) and worker.aside)
        return functools.partial(pool.cure, victim)

    def _freeze(self) -> Mend:
        """Stops a holder for longer than its lease."""
        victim = self._victim("update")
        victim.send_signal(signal.SIGSTOP)
        lease_seconds = float(self._pool.environment["ROLLQ_LEASE_SECONDS"])
        seconds = lease_seconds * self._chance.uniform(1.4, 1.8)
        thaw = threading.Timer(seconds, victim.send_signal, [signal.SIGCONT])
        thaw.start()
        return thaw.join

    def _kill_redis(self) -> None:
        self._servers.kill(self._servers.primary)
        time.sleep(self._chance.uniform(0, 3))
        self._servers.start_again(self._servers.primary)

    def _fail_over(self) -> None:
        """Promotes a replica that has missed at least a step of each job."""
        self._servers.stop_replicating()
        self._jobs.advance()
        self._servers.fail_over()

    def _repeat_messages(self) -> None:
        for job_id in self._jobs.files:
            for worker in self._pool.ledger.live_workers():
                for queue in queues_of(worker):
                    with contextlib.suppress(OperationalError):  # The first after Redis came back.
                        self._app.send_task(task_name(worker.stages[0]), [job_id], queue=queue)

    def _kill_mlflow(self) -> Mend:
        self._pool.mlflow_server.close()
        return functools.partial(self._pool.start_mlflow, wait=False)

    def _refuse_artifacts(self) -> Mend:
        self._wait_for_mlflow()
        answer = self._chance.choice([TOO_LARGE, AWAY])
        has_refused = threading.Event()

        def rule(request: Request) -> tuple[int, str] | None:
            if not request.is_upload:
                return None
            has_refused.set()
            return answer

        self._proxy.rule = rule
        self._jobs.run_until(has_refused.is_set)
        return self._proxy.stop_refusing

    def _delete_run(self) -> None:
        self._wait_for_mlflow()
        mlflow = self._pool.mlflow

        def live_runs() -> list[str]:
            runs = [state.tracking.run_id for state in self._jobs.states()]
            return [r for r in runs if r and mlflow.get_run(r).info.lifecycle_stage == "active"]

        mlflow.delete_run(self._chance.choice(self._jobs.run_until(live_runs)))

    def _wait_for_mlflow(self) -> None:
        self._mend("kill mlflow")
        self._jobs.run_until(lambda: fetch(f"{self._proxy.url}/health"))

    def _workers(self, stage: Stage) -> list[Advert]:
        """Returns the adverts of the stage's workers that are alive and mean to stay."""
        return [
            worker
            for worker in self._pool.ledger.live_workers()
            if worker.stages == [stage] and not worker.is_leaving
            if self._pool.processes[worker.pid].poll() is None
        ]

    def _victim(self, stage: Stage) -> subprocess.Popen[bytes]:
        """Picks a worker of the stage: one in the middle of a unit, if that happens soon."""
        patient_until = time.monotonic() + PATIENCE_SECONDS

        def candidates() -> list[int]:
            states = self._jobs.states()
            holders = {state.holder.worker for state in states if state.holder}
            busy = {u.lease.worker for s in states for u in s.units.values() if u.lease}
            return [
                worker.pid
                for worker in self._workers(stage)
                if worker.worker in holders or stage != "update"
                if worker.worker in busy or time.monotonic() > patient_until
            ]

        return self._pool.processes[self._chance.choice(self._jobs.run_until(candidates))]
