"""A step's statistics, computed from all its rollouts at once, so no split can change them."""

import json
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rollq.pipeline.metrics.episodes import episode_metrics
from rollq.pipeline.metrics.finite import FORWARD_COLUMNS, is_finite, only_finite
from rollq.pipeline.metrics.histogram import Histogram, histogram_of
from rollq.pipeline.metrics.sources import source_metrics
from rollq.schemas.job import Job
from rollq.schemas.metrics import LENGTH_PERCENTILES, Metrics
from rollq.schemas.report import Report, RewardFailures
from rollq.schemas.rollouts import details_column, response_lengths, score_column
from rollq.schemas.sections.rewards import as_metric_name
from rollq.schemas.token_columns import arrays_of, joined, lengths_of

# Log-ratios are capped before `exp`, which overflows float32 at 89.
MAX_LOG_RATIO = 20.0
# The most keys that are read from one reward's details.
MAX_DETAILS = 20
# A detail this large is left out of its mean, whose sum could overflow.
HUGE_DETAIL = 1e300
# The `logprob/` metrics that come of each column.
LOGPROB_METRICS = {
    "entropy": ("entropy",),
    "sampler_logprobs": ("sampler_gap_mean", "sampler_gap_max"),
    "teacher_logprobs": ("teacher_kl",),
    "ref_logprobs": ("response_kl", "kl"),
}


def rollout_metrics(rollouts: pa.Table, job: Job, reports: Sequence[Report]) -> Metrics:
    """Computes a step's `generate/`, `reward/` and `logprob/` metrics."""
    metrics = {
        **_generate_metrics(rollouts),
        **(_reward_metrics(rollouts, job, reports) if job.rewards else {}),
        **source_metrics(rollouts, job),
        **episode_metrics(rollouts, job),
        **_logprob_metrics(_with_finite_logprobs(rollouts)),
    }
    return only_finite(metrics)


def histograms_of(rollouts: pa.Table) -> dict[str, Histogram]:
    """Counts the rollouts' lengths, and their rewards unless none is scored.

    In place of token ids the table may have the lengths, as a stored file gives them.
    """
    if "prompt_ids" in rollouts.column_names:
        lengths = {part: array.tolist() for part, array in _lengths_by_part(rollouts).items()}
    else:
        lengths = {part: values_of(rollouts, f"{part}_length") for part in ("prompt", "response")}
    histograms = {f"{part}_length": histogram_of(values) for part, values in lengths.items()}
    rewards = [reward for reward in values_of(rollouts, "reward") if not math.isnan(reward)]
    if rewards:
        histograms["reward"] = histogram_of(rewards)
    return histograms


def details_of(rollouts: pa.Table, reward_name: str) -> dict[str, list[Any]]:
    """Returns what a reward gave beside its scores, by key, with None where a rollout lacks it."""
    column = details_column(reward_name)
    texts = rollouts[column].to_pylist() if column in rollouts.column_names else []
    rows = [json.loads(text or "{}") for text in texts]
    keys = sorted({key for row in rows for key in row})[:MAX_DETAILS]
    return {key: [row.get(key) for row in rows] for key in keys}


def values_of(rollouts: pa.Table, column: str) -> list[float]:
    """Returns a column's numbers without its nulls. For a column of lists, their lengths."""
    values = rollouts[column].drop_null()
    if pa.types.is_list(values.type):
        values = pc.list_value_length(values)
    return list(values.to_pylist())


def on_actions(rollouts: pa.Table, values: Iterable[NDArray[Any]]) -> NDArray[np.float64]:
    """Lays the rollouts' values for each token end to end, but for tokens that are no action."""
    if "action_mask" not in rollouts.column_names:
        return joined(values, int(lengths_of(rollouts["response_ids"]).sum()))
    masks = arrays_of(rollouts["action_mask"])
    kept = (row[mask] for row, mask in zip(values, masks, strict=True))
    return joined(kept, sum(map(np.count_nonzero, masks)))


def teacher_kl(rollouts: pa.Table) -> float:
    """Estimates the reverse KL from the teacher per token, from the tokens that were sampled."""
    return -float(on_actions(rollouts, _log_ratios(rollouts, "teacher_logprobs")).mean())


def rewards_by_group(rollouts: pa.Table) -> list[list[float]]:
    """Returns each group's rewards, without those of unscored rollouts."""
    groups: dict[int, list[float]] = {}
    for row in rollouts.select(["group", "reward"]).to_pylist():
        rewards = groups.setdefault(row["group"], [])
        if row["reward"] is not None:
            rewards.append(row["reward"])
    return list(groups.values())


def rewards_differ(rewards: Iterable[float | None]) -> bool:
    """Whether any two scored rollouts have different rewards."""
    return len(set(rewards) - {None}) > 1


def failures_of(reports: Sequence[Report], reward_name: str) -> list[RewardFailures]:
    """Returns a reward's failures, from each report that has any."""
    return [
        report.reward_failures[reward_name]
        for report in reports
        if reward_name in report.reward_failures
    ]


def _lengths_by_part(rollouts: pa.Table) -> dict[str, NDArray[np.int64]]:
    return {"prompt": lengths_of(rollouts["prompt_ids"]), "response": response_lengths(rollouts)}


def _generate_metrics(rollouts: pa.Table) -> Metrics:
    metrics: Metrics = {}
    by_part = _lengths_by_part(rollouts)
    for part, array in by_part.items():
        lengths = array.tolist()
        prefix = f"generate/{part}_len_"
        metrics |= _mean_and_std(prefix, lengths)
        metrics[f"{prefix}min"] = min(lengths)
        metrics[f"{prefix}max"] = max(lengths)
        for percent in LENGTH_PERCENTILES:
            metrics[f"{prefix}p{percent}"] = float(np.percentile(array, percent))
    truncated = rollouts["finish_reason"].to_pylist().count("length")
    metrics["generate/truncated_fraction"] = truncated / len(rollouts)
    texts = pc.utf8_trim_whitespace(rollouts["response"])
    # An episode that crashed before its first turn has no response, not even an empty one.
    is_empty = pc.and_(pc.equal(texts, ""), by_part["response"] > 0)
    metrics["generate/empty_fraction"] = pc.mean(is_empty).as_py()
    prompts_truncated = values_of(rollouts, "prompt_truncated")
    metrics["generate/prompt_truncated_fraction"] = statistics.fmean(prompts_truncated)
    return metrics


def _reward_metrics(rollouts: pa.Table, job: Job, reports: Sequence[Report]) -> Metrics:
    groups = rewards_by_group(rollouts)
    stds = [statistics.stdev(rewards) for rewards in groups if len(rewards) > 1]
    varying_groups = sum(std > 0 for std in stds)
    metrics: Metrics = {
        **_mean_and_std("reward/", values_of(rollouts, "reward")),
        "reward/group_std": statistics.fmean(stds) if stds else 0.0,
        "reward/zero_std_fraction": 1 - varying_groups / len(groups),
        "reward/length_correlation": _length_correlation(rollouts),
        "reward/unscored_fraction": rollouts["reward"].null_count / len(rollouts),
    }
    for name, reward in zip(job.reward_names, job.rewards, strict=True):
        metrics |= _mean_and_std(f"reward/{name}/", values_of(rollouts, score_column(name)))
        failed = sum(failures.count for failures in failures_of(reports, name))
        given = sum(report.reward_rollouts.get(name, 0) for report in reports)
        metrics[f"reward/{name}/failed_fraction"] = failed / (given or len(rollouts))
        metrics |= _detail_means(rollouts, name)
        if reward.type == "model":
            truncated = sum(report.reward_truncations.get(name, 0) for report in reports)
            metrics[f"reward/{name}/truncated_fraction"] = truncated / len(rollouts)
    return metrics


def _length_correlation(rollouts: pa.Table) -> float:
    """Correlates reward with length within groups, or over the step if none has two scores."""
    is_scored = rollouts["reward"].is_valid().to_numpy()
    if not is_scored.any():
        return 0.0
    groups = rollouts["group"].to_numpy()[is_scored]
    _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if sizes.max() == 1:
        members, sizes = np.zeros_like(members), np.array([len(members)])
    deviations = []
    for values in (rollouts["reward"].to_numpy(), response_lengths(rollouts)):
        # Scaled, so that no square overflows.
        scaled = values[is_scored] / (np.abs(values[is_scored]).max() or 1)
        deviations.append(scaled - (np.bincount(members, scaled) / sizes)[members])
    of_reward, of_length = deviations
    # Equal values leave only the rounding of their mean.
    if min(np.abs(of_reward).max(), np.abs(of_length).max()) < 1e-12:
        return 0.0
    product = (of_reward * of_length).sum()
    return float(product / np.sqrt((of_reward**2).sum() * (of_length**2).sum()))


def _detail_means(rollouts: pa.Table, reward_name: str) -> Metrics:
    """Averages each of a reward's details that has numbers."""
    metrics: Metrics = {}
    for key, values in details_of(rollouts, reward_name).items():
        numbers = [
            value for value in values if isinstance(value, int | float) and abs(value) < HUGE_DETAIL
        ]
        if numbers:
            stem = as_metric_name(key) or "_"
            metrics[f"reward/{reward_name}/{stem}_mean"] = statistics.fmean(numbers)
    return metrics


def _with_finite_logprobs(rollouts: pa.Table) -> pa.Table:
    """Leaves out each rollout for which a forward pass gave NaN or infinity."""
    keep = np.all([is_finite(rollouts, column) for column in FORWARD_COLUMNS], axis=0)
    return rollouts if keep.all() else rollouts.filter(keep)


def _logprob_metrics(rollouts: pa.Table) -> Metrics:
    """Computes the `logprob/` metrics, with one float64 for each token at a time."""
    present = [column for column in LOGPROB_METRICS if column in rollouts.column_names]
    if not response_lengths(rollouts).sum():
        return {f"logprob/{name}": None for column in present for name in LOGPROB_METRICS[column]}
    entropy = float(on_actions(rollouts, arrays_of(rollouts["entropy"])).mean())
    metrics: Metrics = {"logprob/entropy": entropy}
    if "sampler_logprobs" in present:
        gaps = on_actions(rollouts, map(np.abs, _log_ratios(rollouts, "sampler_logprobs")))
        metrics["logprob/sampler_gap_mean"] = float(gaps.mean())
        metrics["logprob/sampler_gap_max"] = float(gaps.max())
        del gaps
    if "teacher_logprobs" in present:
        metrics["logprob/teacher_kl"] = teacher_kl(rollouts)
    if "ref_logprobs" in present:
        total_kl = -on_actions(rollouts, _log_ratios(rollouts, "ref_logprobs")).sum()
        metrics["logprob/response_kl"] = float(total_kl / len(rollouts))
        token_kls = on_actions(rollouts, map(_token_kls, _log_ratios(rollouts, "ref_logprobs")))
        metrics["logprob/kl"] = float(token_kls.mean())
    return metrics


def _log_ratios(rollouts: pa.Table, column: str) -> Iterator[NDArray[np.float64]]:
    """Yields, for each rollout, a column's log-probs less those of `logprobs`."""
    pairs = zip(arrays_of(rollouts[column]), arrays_of(rollouts["logprobs"]), strict=True)
    return (np.subtract(other, logprobs, dtype=np.float64) for other, logprobs in pairs)


def _token_kls(log_ratios: NDArray[np.float64]) -> NDArray[np.float64]:
    """Estimates the KL at each token from its log-ratio, in a way that is never negative."""
    capped = np.minimum(log_ratios, MAX_LOG_RATIO)
    kls: NDArray[np.float64] = np.expm1(capped) - capped
    return kls


def _mean_and_std(prefix: str, values: Sequence[float]) -> Metrics:
    if not values:
        return {f"{prefix}mean": None, f"{prefix}std": None}
    std = statistics.stdev(values) if len(values) > 1 else 0.0
    return {f"{prefix}mean": statistics.fmean(values), f"{prefix}std": std}
