"""Measures how busy Celery and Redis keep 32 workers whose stages sleep, and Redis's load."""

import itertools
import sys
import time
from pathlib import Path

import redis

from ops.benchmark.measure import show
from tests.processes.pool import Pool
from tests.processes.services import running, wait_until
from tests.tiny import make_model, write_job

WORKERS = 32
STEPS_MEASURED = 3
# Running totals, each read from the reply to Redis's INFO.
COUNTERS = {
    "commands": lambda info: info["total_commands_processed"],
    "MB in and out": lambda i: (i["total_net_input_bytes"] + i["total_net_output_bytes"]) / 1e6,
    "CPU ms": lambda info: 1000 * (info["used_cpu_sys"] + info["used_cpu_user"]),
}


def main(folder: Path, repeats: int) -> None:
    sizes = {"steps": 1000, "prompts_per_step": WORKERS, "staleness": 2}
    model = make_model(folder / "model")
    job = write_job(folder, model, generate={"prompts_per_batch": 1}, train=sizes)
    with Pool(folder, with_mlflow_server=False) as pool, (folder / "sleeps").open("a") as sleeps:
        for stages in ["update", *["generate,reward,logprob"] * (WORKERS - 1)]:
            command = [sys.executable, "-m", "ops.benchmark.sleeper", stages]
            pool.enter_context(running(command, pool.environment, stdout=sleeps, stderr=pool.log))
        wait_until(lambda: time.sleep(1) or len(pool.ledger.live_workers()) == WORKERS, 600)
        job_id = pool.client.submit(job, ["model.dtype=float32"])
        server = redis.from_url(pool.redis_url)
        marks = []
        for step in range(1, 2 + repeats * STEPS_MEASURED, STEPS_MEASURED):
            wait_until(lambda s=step: time.sleep(0.5) or pool.ledger.read(job_id).step >= s, 600)
            marks.append((time.time(), server.info()))
    lines = (folder / "sleeps").read_text().splitlines()
    _show_figures(marks, [tuple(map(float, line.split())) for line in lines])


def _show_figures(
    marks: list[tuple[float, dict[str, float]]], spans: list[tuple[float, ...]]
) -> None:
    """Prints the figures of the periods between marks, each of which is a time and Redis's INFO.

    A span is the start and the end of one unit's sleep.
    """
    rows: dict[str, list[float]] = {}
    for (start, before), (end, after) in itertools.pairwise(marks):
        busy = sum(max(0, min(end, last) - max(start, first)) for first, last in spans)
        units = sum(start < last <= end for _, last in spans)
        costs = {name: read(after) - read(before) for name, read in COUNTERS.items()}
        figures = {
            "share of the time that workers are busy": busy / WORKERS / (end - start),
            "units a second": units / (end - start),
            **{f"Redis for a unit: {name}": cost / units for name, cost in costs.items()},
            "Redis's share of one core": costs["CPU ms"] / 1000 / (end - start),
        }
        for label, value in figures.items():
            rows.setdefault(label, []).append(value)
    for label, values in rows.items():
        show(label, values)
