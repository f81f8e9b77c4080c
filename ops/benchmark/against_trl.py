"""Runs rollq, through Celery and Redis, and then TRL on the same work, and prints the ratios."""

import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import psutil
import typer

from rollq.examples import job_file
from rollq.schemas.job_file import load_job
from rollq.stack import find_redis_server

STEPS = 5
SAMPLE_SECONDS = 0.1


@dataclass
class Result:
    steps: list[dict[str, float]]
    peak_bytes: int
    wall_seconds: float

    def mean(self, metric: str, first_step: int = 1) -> float:
        return fmean(step[metric] for step in self.steps[first_step - 1 :])


def write_job(folder: Path, seed: int) -> Path:
    """The arithmetic example with its data shuffled here, so both sides get the same prompts."""
    job = load_job(job_file("example:arithmetic"), [f"train.steps={STEPS}", f"seed={seed}"])
    rows = Path(job.data.train).read_text().splitlines(keepends=True)
    random.Random(seed).shuffle(rows)
    (folder / "train.jsonl").write_text("".join(rows))
    job = job.replace(data={"train": str(folder / "train.jsonl"), "shuffle": False})
    (folder / "job.json").write_text(job.model_dump_json(exclude_none=True))
    return folder / "job.json"


def measure(command: list[str], out: Path) -> Result:
    """Memory is the highest sum of resident sizes over the command and all that it starts."""
    out.mkdir()
    environment = {**os.environ, "ROLLQ_HOME": str(out / "home"), "CUDA_VISIBLE_DEVICES": ""}
    environment["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for setting in ("ROLLQ_STORE", "MLFLOW_TRACKING_URI"):
        environment.pop(setting, None)
    started, peak = time.perf_counter(), 0
    with (out / "log").open("w") as log:
        process = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                # A child that has forked and not yet started its program is its parent over again.
                distinct = {tuple(member.cmdline()): member for member in reversed(family)}
                peak = max(peak, sum(member.memory_info().rss for member in distinct.values()))
            time.sleep(SAMPLE_SECONDS)
    if process.returncode:
        sys.exit((out / "log").read_text())
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return Result(steps, peak, time.perf_counter() - started)


def main(trl_python: Path, seed: int = 0) -> None:
    if not find_redis_server():
        sys.exit("There is no redis-server, so rollq would run inline. Run `make install`.")
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = Path(scratch, "rollq"), Path(scratch, "trl")
        job = str(write_job(Path(scratch), seed))
        rollq = measure([sys.executable, "-m", "rollq", "run", job, "--out", str(ours)], ours)
        script = Path(__file__).with_name("train_with_trl.py")
        trl = measure([str(trl_python), str(script), job, str(theirs)], theirs)
    print("| | rollq | TRL | ratio |\n|---|---|---|---|")
    for label, figures in {
        f"seconds a step, steps 1 to {STEPS}": [r.mean("step/seconds") for r in (rollq, trl)],
        f"seconds a step, steps 2 to {STEPS}": [r.mean("step/seconds", 2) for r in (rollq, trl)],
        "peak memory of all processes, GB": [r.peak_bytes / 1e9 for r in (rollq, trl)],
        "seconds from start to exit": [r.wall_seconds for r in (rollq, trl)],
        "tokens a response": [r.mean("generate/response_len_mean") for r in (rollq, trl)],
        "mean reward": [r.mean("reward/mean") for r in (rollq, trl)],
    }.items():
        print(f"| {label} | {figures[0]:.2f} | {figures[1]:.2f} | {figures[0] / figures[1]:.2f} |")


if __name__ == "__main__":
    typer.run(main)
