"""Runs rollq, through Celery and Redis, and then TRL on the same work. A repeat is a new seed."""

import time
from pathlib import Path
from statistics import fmean

import torch

from ops.benchmark import workloads
from ops.benchmark.against_trl.runs import Result, run_rollq, run_trl
from ops.benchmark.measure import show
from rollq.pipeline.models.fast_path.cpu_linear import speed_up_linear_layers
from rollq.schemas.job import STAGES

# The number of weights in SmolLM2-135M, whose embedding is its output head too.
WEIGHTS = 134_515_008
# One to sample, one for the log-probs, and the worth of two for the backward pass.
FORWARD_PASSES = 4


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
