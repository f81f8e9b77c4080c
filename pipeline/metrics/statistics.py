"""A step's statistics, computed from all its rollouts at once, so no split can change them."""

import json
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rollq.schemas.job import Job
from rollq.schemas.metrics import Metrics
from rollq.schemas.report import Report
from rollq.schemas.rollouts import details_column, score_column
from rollq.schemas.sections.rewards import as_metric_name

# Log-ratios are capped before `exp`, which overflows float32 at 89.
MAX_LOG_RATIO = 20.0
MAX_DETAILS = 20


def rollout_metrics(rollouts: pa.Table, job: Job, reports: Sequence[Report]) -> Metrics:
    return {
        **_generate_metrics(rollouts),
        **_reward_metrics(rollouts, job, reports),
        **_logprob_metrics(rollouts),
    }


def details_of(rollouts: pa.Table, reward_name: str) -> dict[str, list[Any]]:
    """By key, what a reward gave beside its scores, with None for a rollout that lacks it."""
    column = details_column(reward_name)
    texts = rollouts[column].to_pylist() if column in rollouts.column_names else []
    rows = [json.loads(text or "{}") for text in texts]
    keys = sorted({key for row in rows for key in row})[:MAX_DETAILS]
    return {key: [row.get(key) for row in rows] for key in keys}


def values_of(rollouts: pa.Table, column: str) -> list[float]:
    """A column's numbers without its nulls. Of a list, its length."""
    values = rollouts[column].drop_null()
    return list(
        (pc.list_value_length(values) if pa.types.is_list(values.type) else values).to_pylist()
    )


def token_values(rollouts: pa.Table, column: str) -> NDArray[np.float64]:
    return np.asarray(pc.list_flatten(rollouts[column]).to_numpy(), dtype=np.float64)


def rewards_by_group(rollouts: pa.Table) -> list[list[float]]:
    groups: dict[int, list[float]] = {}
    for row in rollouts.select(["group", "reward"]).to_pylist():
        groups.setdefault(row["group"], []).extend([] if row["reward"] is None else [row["reward"]])
    return list(groups.values())


def rewards_differ(rewards: Iterable[float | None]) -> bool:
    return len(set(rewards) - {None}) > 1


def _generate_metrics(rollouts: pa.Table) -> Metrics:
    metrics: Metrics = {}
    for part in ("prompt", "response"):
        lengths, name = values_of(rollouts, f"{part}_ids"), f"generate/{part}_len_"
        metrics |= {
            **_mean_and_std(name, lengths),
            f"{name}min": min(lengths),
            f"{name}max": max(lengths),
        }
    truncated = rollouts["finish_reason"].to_pylist().count("length")
    return metrics | {
        "generate/truncated_fraction": truncated / len(rollouts),
        "generate/prompt_truncated_fraction": statistics.fmean(
            values_of(rollouts, "prompt_truncated")
        ),
    }


def _reward_metrics(rollouts: pa.Table, job: Job, reports: Sequence[Report]) -> Metrics:
    groups = rewards_by_group(rollouts)
    stds = [statistics.stdev(rewards) for rewards in groups if len(rewards) > 1]
    metrics: Metrics = {
        **_mean_and_std("reward/", values_of(rollouts, "reward")),
        "reward/group_std": statistics.fmean(stds) if stds else 0.0,
        "reward/zero_std_fraction": 1 - sum(std > 0 for std in stds) / len(groups),
        "reward/unscored_fraction": rollouts["reward"].null_count / len(rollouts),
    }
    for name, reward in zip(job.reward_names, job.rewards, strict=True):
        metrics |= _mean_and_std(f"reward/{name}/", values_of(rollouts, score_column(name)))
        failed = sum(r.reward_failures[name].count for r in reports if name in r.reward_failures)
        given = sum(report.reward_rollouts.get(name, 0) for report in reports)
        metrics[f"reward/{name}/failed_fraction"] = failed / (given or len(rollouts))
        for key, values in details_of(rollouts, name).items():
            if numbers := [v for v in values if isinstance(v, int | float) and abs(v) < 1e300]:
                stem = as_metric_name(key) or "_"
                metrics[f"reward/{name}/{stem}_mean"] = statistics.fmean(numbers)
        if reward.type == "model":
            truncated = sum(report.reward_truncations.get(name, 0) for report in reports)
            metrics[f"reward/{name}/truncated_fraction"] = truncated / len(rollouts)
    return metrics


def _logprob_metrics(rollouts: pa.Table) -> Metrics:
    logprobs = token_values(rollouts, "logprobs")
    gap = np.abs(logprobs - token_values(rollouts, "sampler_logprobs"))
    metrics: Metrics = {
        "logprob/entropy": float(token_values(rollouts, "entropy").mean()),
        "logprob/sampler_gap_mean": float(gap.mean()),
        "logprob/sampler_gap_max": float(gap.max()),
    }
    if "ref_logprobs" in rollouts.column_names:
        log_ratio = token_values(rollouts, "ref_logprobs") - logprobs
        metrics["logprob/response_kl"] = float((-log_ratio).sum() / len(rollouts))
        log_ratio = np.minimum(log_ratio, MAX_LOG_RATIO)
        metrics["logprob/kl"] = float((np.expm1(log_ratio) - log_ratio).mean())
    return metrics


def _mean_and_std(prefix: str, values: Sequence[float]) -> Metrics:
    if not values:
        return {f"{prefix}mean": None, f"{prefix}std": None}
    std = statistics.stdev(values) if len(values) > 1 else 0.0
    return {f"{prefix}mean": statistics.fmean(values), f"{prefix}std": std}
