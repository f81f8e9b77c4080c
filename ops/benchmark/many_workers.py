"""Measures how busy a large pool stays, and what a unit costs Redis, with stages that sleep."""

import itertools
import sys
import time
from pathlib import Path
from typing import NamedTuple

import redis

from ops.benchmark.measure import show
from tests.processes.pool import Pool
from tests.processes.services import running, wait_until
from tests.tiny import make_model, write_job

BATCH_STAGES = "generate,reward,logprob"
# The stages and the number of the workers in each process. The one for rewards also logs to MLflow.
LARGE_POOL = [("update", 1), ("reward", 1), (BATCH_STAGES, 30), *[(BATCH_STAGES, 32)] * 7]
SMALL_POOL = [("update", 1), ("reward", 1), (BATCH_STAGES, 8)]
STEPS_MEASURED = 3
SMALL_STEP = 16
LARGE_STEP = 1024
# Running totals, each read from the reply to Redis's INFO.
COUNTERS = {
    "commands": lambda info: info["total_commands_processed"],
    "kB in and out": lambda i: (i["total_net_input_bytes"] + i["total_net_output_bytes"]) / 1e3,
    "CPU ms": lambda info: 1000 * (info["used_cpu_sys"] + info["used_cpu_user"]),
}


class Period(NamedTuple):
    """What a pool did between the ends of two steps."""

    seconds: float
    busy_seconds: float
    units: int
    # By the names in COUNTERS.
    costs: dict[str, float]


class SleepingPool(Pool):
    """A real Redis, with workers whose stages sleep."""

    def __init__(self, folder: Path, processes: list[tuple[str, int]], *options: str) -> None:
        super().__init__(folder, with_mlflow_server=False)
        self.size = sum(count for _stages, count in processes)
        self._job = write_job(folder, make_model(folder / "model"))
        self._sleeps = folder / "sleeps"
        sleeps = self.enter_context(self._sleeps.open("a"))
        for stages, count in processes:
            command = [sys.executable, "-m", "ops.benchmark.sleeper", stages, count, *options]
            self.enter_context(running(command, self.environment, stdout=sleeps, stderr=self.log))
        wait_until(lambda: time.sleep(1) or len(self.ledger.live_workers()) == self.size, 600)

    def measure(self, batches: int, staleness: int, steps: int, repeats: int) -> list[Period]:
        """Runs a job of so many batches a step, for periods of so many steps after the second."""
        overrides = [
            "model.dtype=float32",
            "generate.prompts_per_batch=1",
            f"train={{steps: 100000, prompts_per_step: {batches}, staleness: {staleness}}}",
            # So that every worker of the pool takes logprob units, at any staleness.
            "train.recompute=separate",
        ]
        job_id = self.client.submit(self._job, overrides)
        server = redis.from_url(self.redis_url)
        marks = []
        for step in range(2, 3 + repeats * steps, steps):
            while self.ledger.board.listing(job_id).published_step < step:
                time.sleep(0.25)
            marks.append((time.time(), server.info()))
        self.client.cancel(job_id)
        self.finish(job_id, 600)
        lines = self._sleeps.read_text().splitlines()
        sleeps = [tuple(map(float, line.split())) for line in lines]
        return [
            Period(
                seconds=end - start,
                busy_seconds=sum(max(0, min(end, b) - max(start, a)) for a, b in sleeps),
                units=sum(start < woken <= end for _asleep, woken in sleeps),
                costs={name: read(after) - read(before) for name, read in COUNTERS.items()},
            )
            for (start, before), (end, after) in itertools.pairwise(marks)
        ]


def main(folder: Path, repeats: int) -> None:
    with SleepingPool(folder, LARGE_POOL) as pool:
        periods = pool.measure(2 * pool.size, 1, STEPS_MEASURED, repeats)
    show(
        f"share of the time that {pool.size} workers are busy",
        (period.busy_seconds / pool.size / period.seconds for period in periods),
    )
    show("units a second", (period.units / period.seconds for period in periods))
    for name in COUNTERS:
        show(f"Redis for a unit: {name}", _for_a_unit(name, periods))
    show(
        "Redis's share of one core",
        (period.costs["CPU ms"] / 1000 / period.seconds for period in periods),
    )


def unit_cost(folder: Path, repeats: int) -> None:
    """Compares Redis's costs for a unit of a large step with those of a small one."""
    with SleepingPool(folder, SMALL_POOL, "--bare") as pool:
        small = pool.measure(SMALL_STEP, 0, LARGE_STEP // SMALL_STEP, repeats)
        large = pool.measure(LARGE_STEP, 0, 1, repeats)
    for name in COUNTERS:
        in_small = _for_a_unit(name, small)
        in_large = _for_a_unit(name, large)
        show(f"{name} for a unit, at {SMALL_STEP} batches a step", in_small)
        ratios = (a / b for a, b in zip(in_large, in_small, strict=True))
        show(f"{name}, at {LARGE_STEP:,} batches / at {SMALL_STEP}", ratios)


def _for_a_unit(name: str, periods: list[Period]) -> list[float]:
    return [period.costs[name] / period.units for period in periods]
