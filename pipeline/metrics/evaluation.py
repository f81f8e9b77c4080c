"""The statistics of one evaluation."""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import pyarrow as pa

from rollq.pipeline.metrics.finite import only_finite
from rollq.pipeline.metrics.intervals import interval
from rollq.pipeline.metrics.sources import from_source, pass_scores, passes_of
from rollq.pipeline.metrics.statistics import on_actions, teacher_kl
from rollq.pipeline.metrics.symptoms import NEVER_PASSED
from rollq.schemas.job import Job
from rollq.schemas.metrics import Metrics, for_set
from rollq.schemas.rollouts import response_lengths, score_column
from rollq.schemas.token_columns import arrays_of

# These may happen to lie from 0 to 1, and are no shares.
COUNTS = ("eval/response_len_mean", "eval/turns_mean")


def pass_at(k: int, rollouts: int, passed: int) -> float:
    """Returns the chance that k of these rollouts, drawn without replacement, include a pass."""
    return 1 - math.comb(rollouts - passed, k) / math.comb(rollouts, k)


def evaluation_metrics(rollouts: pa.Table, job: Job) -> Metrics:
    """Computes the `eval/` metrics, and the same for each named set."""
    metrics = _means(rollouts, job)
    for name in job.data.eval_names:
        of_set = _means(from_source(rollouts, name), job)
        metrics |= {for_set(metric, name): value for metric, value in of_set.items()}
    return only_finite(metrics)


def _means(rollouts: pa.Table, job: Job) -> Metrics:
    """Computes the metrics of some rollouts. Each is a mean, or None if there is none to take."""
    metrics: Metrics = {}
    for name, by_prompt in _to_average(rollouts, job).items():
        present = [some for some in by_prompt if some]
        values = list(itertools.chain(*present))
        metrics[name] = fmean(values) if values else None
        if job.has_interval(name):
            is_share = name not in COUNTS and all(0 <= value <= 1 for value in values)
            totals = list(map(math.fsum, present))
            ends = interval(totals, list(map(len, present)), is_share=is_share)
            metrics |= _as_metrics(name, ends)
    if job.algorithm.held_out_metric:
        metrics |= _of_logprobs(rollouts, job, job.algorithm.held_out_metric)
    return metrics


def _to_average(rollouts: pa.Table, job: Job) -> dict[str, list[list[float]]]:
    """Returns, for each metric that is a mean over rollouts or prompts, each prompt's values."""
    groups = _rows_by_group(rollouts)

    def by_prompt(values: Sequence[Any]) -> list[list[Any]]:
        return [[values[row] for row in rows if values[row] is not None] for rows in groups]

    assert job.eval
    found = {}
    if job.rewards:
        found["reward_mean"] = by_prompt(rollouts["reward"].to_pylist())
        passes = by_prompt(passes_of(rollouts, job))
        for k in job.eval.ks:
            found[f"pass_at_{k}"] = [
                [pass_at(k, len(some), sum(some))] for some in passes if len(some) >= k
            ]
        for name in job.reward_names:
            found[f"{name}/mean"] = by_prompt(rollouts[score_column(name)].to_pylist())
        found["unscored_fraction"] = by_prompt(rollouts["reward"].is_null().to_pylist())
    found["response_len_mean"] = by_prompt(response_lengths(rollouts).tolist())
    if job.episodes:
        found["turns_mean"] = by_prompt(rollouts["turns"].to_pylist())
    finish_reasons = rollouts["finish_reason"].to_pylist()
    found["truncated_fraction"] = by_prompt([reason == "length" for reason in finish_reasons])
    return {f"eval/{name}": values for name, values in found.items()}


def _of_logprobs(rollouts: pa.Table, job: Job, name: str) -> Metrics:
    """Computes a metric that is a mean over tokens."""
    compute = OF_LOGPROBS[name]
    lengths = response_lengths(rollouts)
    metrics: Metrics = {name: compute(rollouts) if lengths.any() else None}
    if job.has_interval(name):
        groups = [rows for rows in _rows_by_group(rollouts) if lengths[rows].any()]
        counts = [int(lengths[rows].sum()) for rows in groups]
        # Slices, as `take` would first join the table's chunks, each time.
        parts = (pa.concat_tables(rollouts.slice(row, 1) for row in rows) for rows in groups)
        totals = [compute(part) * count for part, count in zip(parts, counts, strict=True)]
        metrics |= _as_metrics(name, interval(totals, counts, is_share=False))
    return metrics


def _rows_by_group(rollouts: pa.Table) -> list[list[int]]:
    rows: dict[int, list[int]] = {}
    for row, group in enumerate(rollouts["group"].to_pylist()):
        rows.setdefault(group, []).append(row)
    return list(rows.values())


def _as_metrics(name: str, ends: tuple[float | None, float | None]) -> Metrics:
    low, high = ends
    return {f"{name}_low": low, f"{name}_high": high}


def _loss(rollouts: pa.Table) -> float:
    return -float(on_actions(rollouts, arrays_of(rollouts["logprobs"])).mean())


# What computes each metric that an algorithm may name as its `held_out_metric`.
OF_LOGPROBS = {"eval/loss": _loss, "eval/teacher_kl": teacher_kl}


def check_pass_threshold(rollouts: pa.Table, job: Job, *, is_last: bool) -> dict[str, str]:
    """Returns a warning if pass@k is 0 because of how passing is defined, as far as that shows."""
    assert job.eval
    if not job.rewards:
        return {}
    name = "' or '".join(job.pass_rewards)
    scores = pass_scores(rollouts, job).drop_null().to_pylist()
    if not scores or not job.eval.ks or max(scores) >= job.eval.pass_threshold:
        return {}
    # Nothing but zeros is also what a policy gets that has yet to learn.
    if not any(scores) and not is_last:
        return {}
    return {
        NEVER_PASSED: f"pass@k is 0, as reward '{name}' never reached eval.pass_threshold of "
        f"{job.eval.pass_threshold:g} in an evaluation: its highest score was {max(scores):.3g}. "
        "If it cannot get there, lower the threshold or name another reward in eval.pass_reward."
    }
