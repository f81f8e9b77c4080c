"""The statistics of one evaluation."""

import math
from collections.abc import Sequence
from statistics import fmean

import pyarrow as pa

from rollq.pipeline.metrics.statistics import values_of
from rollq.schemas.job import Job
from rollq.schemas.metrics import Metrics
from rollq.schemas.rollouts import score_column


def pass_at(k: int, rollouts: int, passed: int) -> float:
    """The chance that k of these rollouts, drawn without replacement, hold one that passed."""
    return 1 - math.comb(rollouts - passed, k) / math.comb(rollouts, k)


def evaluation_metrics(rollouts: pa.Table, job: Job) -> Metrics:
    assert job.eval
    scores = rollouts[score_column(job.eval.pass_reward or job.reward_names[0])].to_pylist()
    passes: dict[int, list[bool]] = {}
    for group, score in zip(rollouts["group"].to_pylist(), scores, strict=True):
        if score is not None:
            passes.setdefault(group, []).append(score >= job.eval.pass_threshold)
    values: dict[str, Sequence[float]] = {
        "reward_mean": values_of(rollouts, "reward"),
        **{
            f"pass_at_{k}": [pass_at(k, len(p), sum(p)) for p in passes.values() if len(p) >= k]
            for k in job.eval.ks
        },
        **{f"{name}/mean": values_of(rollouts, score_column(name)) for name in job.reward_names},
        "unscored_fraction": rollouts["reward"].is_null().to_pylist(),
        "response_len_mean": values_of(rollouts, "response_ids"),
        "truncated_fraction": [end == "length" for end in rollouts["finish_reason"].to_pylist()],
    }
    return {f"eval/{name}": fmean(some) if some else None for name, some in values.items()}
