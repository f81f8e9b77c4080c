"""Trains a GRPO and a PPO job through seeded faults, and checks that they changed nothing."""

import contextlib
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import torch
import typer
from kombu.exceptions import OperationalError

from rollq.schemas.job import STAGES
from rollq.workers.daemon.celery_app import create_app, queue_for, task_name
from rollq.workers.plan.leases import DEFAULT_LEASE_SECONDS
from rollq.workers.plan.planner import units_of
from rollq.workers.tracking.mlflow_setup import set_environment
from tests.drivers import train
from tests.processes.pool import SHORT_LEASE_SECONDS, Pool, QuickPool
from tests.processes.services import wait_until
from tests.tiny import make_model, write_job

ALGORITHMS = {"grpo": {"beta": 0.05}, "ppo": {"type": "ppo", "target_kl": 1.0, "kl_horizon": 500}}
# The jobs grow by this much whenever they near their end, so that every fault meets them running.
MORE_STEPS = 6
FAULTS = [*(f"kill {stage}" for stage in STAGES), "freeze", "redis", "mlflow", "repeat", "sigterm"]


class Chaos:
    def __init__(self, pool: Pool, jobs: list[str], seed: int, lease_seconds: float) -> None:
        self._pool = pool
        self._jobs = jobs
        self._chance = random.Random(seed)
        self._lease_seconds = lease_seconds
        self._app = create_app(pool.redis_url, lambda job_id, unit: None)
        self._thaws: list[threading.Timer] = []
        self._mlflow_returns = 0
        self.done: Counter[str] = Counter()

    def run(self, count: int) -> None:
        """Every kind of fault comes once in each round, in a new order."""
        for number in range(count):
            if number % len(FAULTS) == 0:
                order = self._chance.sample(FAULTS, len(FAULTS))
            if number % 3 == 0:
                self._let_both_jobs_advance()
            time.sleep(self._chance.uniform(0, 1))
            self._keep_jobs_running()
            if self._mlflow_returns and number >= self._mlflow_returns:
                self._restart_mlflow()
            fault = order.pop()
            self._inject(fault, number)
            self.done[fault] += 1
            steps = [self._pool.ledger.read(job_id).step for job_id in self._jobs]
            print(f"fault {number + 1}: {fault}, at steps {steps}", flush=True)
        self._restart_mlflow()
        for thaw in self._thaws:
            thaw.join()

    def _inject(self, fault: str, number: int) -> None:
        pool = self._pool
        if fault.startswith("kill") or fault == "sigterm":
            stage = "update" if fault == "sigterm" else fault.split()[1]
            self._victim(stage).send_signal(
                signal.SIGTERM if fault == "sigterm" else signal.SIGKILL
            )
            pool.start(stage)
        elif fault == "freeze":
            victim = self._victim("update")
            victim.send_signal(signal.SIGSTOP)
            seconds = self._lease_seconds * self._chance.uniform(1.4, 1.8)
            self._thaws.append(threading.Timer(seconds, victim.send_signal, [signal.SIGCONT]))
            self._thaws[-1].start()
        elif fault == "redis":
            pool.redis_server.close()
            time.sleep(self._chance.uniform(0, 3))
            pool.start_redis()
        elif fault == "mlflow":
            pool.mlflow_server.close()
            self._mlflow_returns = number + 3
        else:
            self._repeat_messages()

    def _victim(self, stage: str) -> subprocess.Popen[bytes]:
        """A live worker of that stage: one in the middle of a unit, if that happens soon."""
        pool, patience = self._pool, time.monotonic() + 3

        def candidates() -> list[int]:
            states = [pool.ledger.read(job_id) for job_id in self._jobs]
            busy = {u.lease.worker for s in states for u in s.units.values() if u.lease}
            return [
                worker.pid
                for worker in pool.ledger.live_workers()
                if worker.stages == [stage] and pool.processes[worker.pid].poll() is None
                if worker.held_job or stage != "update"
                if worker.worker in busy or time.monotonic() > patience
            ]

        return pool.processes[self._chance.choice(wait_until(candidates, 300))]

    def _repeat_messages(self) -> None:
        for job_id in self._jobs:
            state = self._pool.ledger.read(job_id)
            for unit in 2 * [
                *units_of(state, max(1, state.step)),
                *units_of(state, state.step + 1),
            ]:
                with contextlib.suppress(OperationalError):  # The first after Redis came back.
                    queue = queue_for(state, unit)
                    arguments = (job_id, unit.step, unit.batch, unit.kind)
                    self._app.send_task(task_name(unit.stage), arguments, queue=queue)

    def _restart_mlflow(self) -> None:
        if self._mlflow_returns:
            self._pool.start_mlflow(wait=False)
            self._mlflow_returns = 0

    def _keep_jobs_running(self) -> None:
        for job_id in self._jobs:
            state = self._pool.ledger.read(job_id)
            if state.state == "failed":
                sys.exit(f"{job_id} failed: {state.error}")
            if state.steps - state.step < MORE_STEPS:
                self._pool.client.resume(job_id, state.steps + 2 * MORE_STEPS)

    def _let_both_jobs_advance(self) -> None:
        ledger = self._pool.ledger
        before = {job_id: ledger.read(job_id).step for job_id in self._jobs}

        def advanced() -> bool:
            self._keep_jobs_running()
            return all(ledger.read(job_id).step > step for job_id, step in before.items())

        wait_until(advanced, 300)


def main(faults: int = 108, seed: int = 0, keep: Path | None = None, quick: bool = False) -> None:
    """Runs the jobs through the faults.

    With --keep, the store and the workers' log stay in that folder. With --quick, the workers are
    forked and their leases short, as in the tests.
    """
    torch.set_num_threads(1)
    set_environment()
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep or Path(scratch)
        model = make_model(folder / "model")
        sections = {
            "generate": {"rollouts_per_prompt": 8, "max_new_tokens": 24, "prompts_per_batch": 4},
            "train": {
                "steps": MORE_STEPS,
                "prompts_per_step": 8,
                "minibatches": 2,
                "learning_rate": 1e-3,
            },
            "data": {"eval": "train.jsonl"},
            "eval": {"every": 1 + MORE_STEPS},
            "checkpoint": {"every": 5},
            # Kills come faster here than units finish.
            "unit": {"attempts": 50},
        }
        files = [
            write_job(folder / name, model, name=name, algorithm=algorithm, **sections)
            for name, algorithm in ALGORITHMS.items()
        ]
        pool_class = QuickPool if quick else Pool
        lease_seconds = SHORT_LEASE_SECONDS if quick else DEFAULT_LEASE_SECONDS
        with pool_class(folder) as pool:
            for stage in (*STAGES, "update", "update"):
                pool.start(stage)
            pool.start_mlflow()
            jobs = [pool.client.submit(file) for file in files]
            chaos = Chaos(pool, jobs, seed, lease_seconds)
            chaos.run(faults)
            print(f"{faults} faults: {dict(chaos.done)}")
            for job_id, file in zip(jobs, files, strict=True):
                check(pool, job_id, file)


def check(pool: Pool, job_id: str, file: Path) -> None:
    disturbed = pool.finish(job_id, seconds=900)
    state = disturbed.state
    if state.state != "succeeded":
        sys.exit(f"{job_id} {state.state}: {state.error}")
    calm = train(file, f"train.steps={state.steps}")
    if (disturbed.checksum, disturbed.rollouts()) != (calm.checksum, calm.rollouts()):
        sys.exit(f"{job_id} differs from an undisturbed run.")
    expected: dict[str, list[tuple[int, float]]] = {}
    for record in [*disturbed.records, *disturbed.job_store.read_evaluations(state)]:
        for name, value in record.metrics.items():
            expected.setdefault(name, []).extend([] if value is None else [(record.step, value)])
    mlflow = pool.mlflow
    for name, points in expected.items():
        logged = mlflow.get_metric_history(state.tracking.run_id, name)
        if sorted((point.step, point.value) for point in logged) != points:
            sys.exit(f"MLflow does not have {name} of {job_id} exactly once a step.")
    retries = {stage: int(sum(disturbed.metric(f"{stage}/retries"))) for stage in STAGES}
    print(
        f"{job_id}: {state.steps} steps are bit-identical to an inline run, and MLflow has "
        f"{len(expected)} metrics once a step. Units done again: {retries}"
    )


if __name__ == "__main__":
    typer.run(main)
