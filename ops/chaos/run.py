"""Trains a GRPO and a PPO job through seeded faults, and checks that they changed nothing."""

import contextlib
import random
import tempfile
import time
from pathlib import Path

import torch

from ops.chaos.checks import NAN_EVERY, check_broken_job, check_job
from ops.chaos.faults import Faults
from ops.chaos.jobs import Jobs
from rollq.schemas.job import STAGES
from rollq.workers.tracking.mlflow_setup import set_environment
from tests.processes.ailing import AilingPool
from tests.processes.mlflow_proxy import MlflowProxy
from tests.processes.pool import SHORT_LEASE_SECONDS
from tests.processes.sentinels import ReplicatedRedis

# One to spare in each stage. Each job takes an update worker for itself.
WORKERS = (*STAGES, *STAGES, "update")
# The jobs must do another step after so many faults.
FAULTS_IN_A_ROW = 3


def main(
    rounds: int = 19,
    seed: int = 0,
    lease_seconds: float = SHORT_LEASE_SECONDS,
    keep: Path | None = None,
) -> None:
    """Runs the jobs through rounds in which every kind of fault comes once, in a new order.

    With --keep, the store and the workers' log stay in that folder.
    """
    torch.set_num_threads(1)
    set_environment()
    with contextlib.ExitStack() as stack:
        folder = keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        servers = stack.enter_context(ReplicatedRedis())
        pool = AilingPool(folder, redis_url=servers.url, nan_every=NAN_EVERY)
        stack.enter_context(pool)
        proxy = pool.enter_context(MlflowProxy(pool.mlflow_port))
        pool.environment["MLFLOW_TRACKING_URI"] = proxy.url
        pool.environment["ROLLQ_LEASE_SECONDS"] = str(lease_seconds)
        pool.start_mlflow(wait=False)
        for stage in WORKERS:
            pool.start(stage)
        jobs = Jobs(pool)
        chance = random.Random(seed)
        _inject_rounds(Faults(pool, servers, proxy, jobs, chance), jobs, rounds, chance)
        for job_id, file in jobs.files.items():
            check_job(pool, job_id, file)
        check_broken_job(pool, jobs.model)


def _inject_rounds(faults: Faults, jobs: Jobs, rounds: int, chance: random.Random) -> None:
    kinds = faults.names
    order = [name for _ in range(rounds) for name in chance.sample(kinds, len(kinds))]
    for number, name in enumerate(order):
        if number % FAULTS_IN_A_ROW == 0:
            jobs.advance()
        time.sleep(chance.uniform(0, 0.5))
        faults.inject(name)
        steps = [state.step for state in jobs.states()]
        print(f"fault {number + 1} of {len(order)}: {name}, at steps {steps}", flush=True)
    faults.mend_all()
