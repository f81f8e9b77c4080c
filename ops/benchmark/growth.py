"""Measures how logprob and update grow with ten times the rollouts, or ten times their length."""

import random
from pathlib import Path

import psutil
import pyarrow as pa

from ops.benchmark import workloads
from ops.benchmark.measure import show
from rollq.pipeline.metrics.measuring import measured
from rollq.pipeline.system.memory import release_memory
from rollq.schemas.job import Job
from rollq.schemas.rollouts import schema_after
from tests.drivers import Stages

MICRO_BATCH_TOKENS = 256
PROMPT_TOKENS = 20
GROUP = 4
# Rollouts, and the length of each. The first fills two micro-batches.
SIZES = {"base": (20, 20), "10x the rollouts": (200, 20), "10x the length": (20, 200)}
# SmolLM2-135M's arithmetic for a token, and for each earlier token that it attends to.
TOKEN_FLOP = 2 * 134_515_008
ATTENTION_FLOP = 4 * 30 * 576


def main(folder: Path, repeats: int) -> None:
    settings = [f"train.micro_batch_tokens={MICRO_BATCH_TOKENS}", "train.recompute=separate"]
    stages = Stages(workloads.short(folder), *settings)
    for _ in range(2):  # So that both stages' models and the optimiser's state are there.
        _costs(stages, GROUP, 2)
    runs = [{name: _costs(stages, *size) for name, size in SIZES.items()} for _ in range(repeats)]
    for name in list(SIZES)[1:]:
        show(f"{name}: arithmetic / base", [_flop(*SIZES[name]) / _flop(*SIZES["base"])])
        for cost in runs[0]["base"]:
            show(f"{name}: {cost} / base", (run[name][cost] / run["base"][cost] for run in runs))
    for stage in ("logprob", "update"):
        sizes = [run["base"][f"{stage} memory"] for run in runs]
        show(f"base: {stage} working memory, MiB", sizes)


def _costs(stages: Stages, rollouts: int, length: int) -> dict[str, float]:
    """Runs logprob and update on a made-up batch, and returns the time and memory of each.

    The memory is working memory: the peak, less what was in use before.
    """

    def update(batch: pa.Table) -> pa.Table:
        return stages.job_stages.training()(batch, stages.report)

    batch = _made_up(stages.job, rollouts, length)
    costs = {}
    for stage, run in (("logprob", stages.logprob), ("update", update)):
        release_memory()
        before_mb = psutil.Process().memory_info().rss / 2**20
        with measured() as report:
            batch = run(batch)
        costs[f"{stage} time"] = report.seconds
        costs[f"{stage} memory"] = report.peak_memory_mb - before_mb
    return costs


def _made_up(job: Job, rollouts: int, length: int) -> pa.Table:
    """Returns a scored batch of random tokens, in which each group shares a prompt."""

    def tokens(count: int, seed: str) -> list[int]:
        return random.Random(seed).choices(range(100, 40_000), k=count)

    rows = [
        dict.fromkeys(("response", "finish_reason"), "")
        | {"step": 1, "version": 0, "row": 0, "group": n // GROUP, "rollout": n % GROUP}
        | {"prompt_ids": tokens(PROMPT_TOKENS, f"prompt {n // GROUP}"), "prompt_truncated": False}
        | {"response_ids": tokens(length, str(n)), "loss_mask": [True] * length}
        | {"sampler_logprobs": [0.0] * length, "reward": float(n % GROUP)}
        for n in range(rollouts)
    ]
    return pa.Table.from_pylist(rows, schema_after("reward", job))


def _flop(rollouts: int, length: int) -> float:
    """Counts the arithmetic of one forward pass, in which each group's prompt runs once."""

    def flop_at(positions: range) -> int:
        return sum(TOKEN_FLOP + ATTENTION_FLOP * (position + 1) for position in positions)

    response = range(PROMPT_TOKENS, PROMPT_TOKENS + length - 1)
    return rollouts / GROUP * flop_at(range(PROMPT_TOKENS)) + rollouts * flop_at(response)
