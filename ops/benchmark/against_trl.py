"""Runs rollq, through Celery and Redis, and then TRL on the same work. A repeat is a new seed."""

import json
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq
import torch

from ops.benchmark import workloads
from ops.benchmark.measure import measure, show
from rollq.local.stack import find_redis_server
from rollq.pipeline.models.fast_path.cpu_linear import speed_up_linear_layers
from rollq.pipeline.models.fast_path.tree import build_tree
from rollq.pipeline.system.processes import PYTHON
from rollq.schemas.job import STAGES

# The number of weights in SmolLM2-135M, whose embedding is its output head too.
WEIGHTS = 134_515_008
# One to sample, one for the log-probs, and the worth of two for the backward pass.
FORWARD_PASSES = 4


@dataclass
class Result:
    """What one training run measured: each step's metrics, and the peak of its memory."""

    steps: list[dict[str, float]]
    peak_gb: float
    # The distinct tokens of each step, in rollq's runs.
    tokens: list[int]

    def mean(self, metric: str) -> float:
        return fmean(step[metric] for step in self.steps)

    @property
    def seconds(self) -> float:
        """The mean time of a step after the first, which loads the model and warms up."""
        return fmean(step["step/seconds"] for step in self.steps[1:])


def short(folder: Path, repeats: int, trl_python: Path) -> None:
    """Compares rollq with TRL, and with its own inline run, on short responses."""
    jobs = [workloads.short(folder / str(seed), seed) for seed in range(repeats)]
    runs = [(run_rollq(job), run_rollq(job, "--inline"), run_trl(job, trl_python)) for job in jobs]
    _compare([(ours, trl) for ours, _, trl in runs])
    show("inline: seconds a step", (inline.seconds for _, inline, _ in runs))
    show("Celery / inline", (ours.seconds / inline.seconds for ours, inline, _ in runs))
    show("inline: peak memory, GB", (inline.peak_gb for _, inline, _ in runs))


def long(folder: Path, repeats: int, trl_python: Path, gsm8k: Path | None) -> None:
    """Compares rollq with TRL on long responses."""
    jobs = [workloads.long(folder / str(seed), seed, gsm8k) for seed in range(repeats)]
    _compare([(run_rollq(job), run_trl(job, trl_python)) for job in jobs])


def continuous_batching(folder: Path, repeats: int, trl_python: Path) -> None:
    """Measures whether TRL would do better with its continuous batching."""
    jobs = [workloads.short(folder / str(seed), seed, "train.steps=2") for seed in range(repeats)]
    runs = [(run_trl(job, trl_python, "--continuous"), run_trl(job, trl_python)) for job in jobs]
    show("TRL's seconds a step, with it / without", (on.seconds / off.seconds for on, off in runs))
    show("TRL's peak memory, with it / without", (on.peak_gb / off.peak_gb for on, off in runs))


def _compare(runs: list[tuple[Result, Result]]) -> None:
    """Prints the figures for pairs of runs, each of which is rollq's and then TRL's."""
    for side, name in enumerate(("rollq", "TRL")):
        results = [run[side] for run in runs]
        lengths = [result.mean("generate/response_len_mean") for result in results]
        show(f"{name}: seconds a step", (result.seconds for result in results))
        show(f"{name}: peak memory, GB", (result.peak_gb for result in results))
        show(f"{name}: tokens a response", lengths)
    show("TRL's time / rollq's", (trl.seconds / ours.seconds for ours, trl in runs))
    show("rollq's memory / TRL's", (ours.peak_gb / trl.peak_gb for ours, trl in runs))
    rate = _matmul_rate()
    show("matmul, GFLOP/s", [rate / 1e9])
    seconds_a_token = FORWARD_PASSES * 2 * WEIGHTS / rate
    limits = [(seconds_a_token * fmean(ours.tokens[1:]), ours) for ours, _ in runs]
    show("compute limit, seconds a step", (limit for limit, _ in limits))
    show("share of the compute limit", (limit / ours.seconds for limit, ours in limits))
    for metric in (*(f"{stage}/seconds" for stage in STAGES), "update/publish_seconds"):
        means = [fmean(step[metric] for step in ours.steps[1:]) for ours, _ in runs]
        show(f"{metric}, after step 1", means)


def run_rollq(job: Path, *options: str, keep_as: Path | None = None) -> Result:
    if not find_redis_server():
        raise SystemExit("There is no redis-server, so rollq would run inline. Run `make install`.")
    out = job.with_name("out")
    command = [*PYTHON, "-m", "rollq", "run", str(job), "--no-ui", "--out", str(out), *options]
    return _run(command, out, keep_as)


def run_trl(job: Path, python: Path, *options: str, keep_as: Path | None = None) -> Result:
    script = Path(__file__).with_name("train_with_trl.py")
    out = job.with_name("out")
    return _run([str(python), str(script), str(job), str(out), *options], out, keep_as)


def _run(command: list[str], out: Path, keep_as: Path | None) -> Result:
    """Measures a training command, reads what it wrote to `out`, and moves or deletes that."""
    out.mkdir()
    peak_gb = measure(command, {"ROLLQ_HOME": str(out / "home")}).peak_gb
    steps = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
    tables = [pq.read_table(file).to_pylist() for file in sorted(out.glob("rollouts/*"))]
    trees = [
        build_tree([r["prompt_ids"] + r["response_ids"][:-1] for r in rows]) for rows in tables
    ]
    if keep_as:
        out.rename(keep_as)
    else:
        shutil.rmtree(out)
    return Result(steps, peak_gb, [len(tree.tokens) for tree in trees])


def _matmul_rate(size: int = 2048) -> float:
    """Returns this machine's FLOP/s in the fastest of ten large products of rollq's own layer."""
    matrix = torch.randn(size, size)
    layer = torch.nn.Linear(size, size, bias=False)
    speed_up_linear_layers(layer)
    seconds = []
    for _ in range(10):
        started = time.perf_counter()
        layer(matrix)
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
