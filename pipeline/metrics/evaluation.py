"""The statistics of one evaluation."""

import math
from collections.abc import Sequence
from statistics import fmean

import pyarrow as pa

from rollq.pipeline.metrics.finite import only_finite
from rollq.pipeline.metrics.sources import from_source, pass_scores, passes_of
from rollq.pipeline.metrics.statistics import on_actions, teacher_kl, values_of
from rollq.pipeline.metrics.symptoms import NEVER_PASSED
from rollq.schemas.job import Job
from rollq.schemas.metrics import Metrics, for_set
from rollq.schemas.rollouts import response_lengths, score_column
from rollq.schemas.token_columns import arrays_of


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
    to_average = _of_rewards(rollouts, job) if job.rewards else {}
    to_average["response_len_mean"] = response_lengths(rollouts).tolist()
    if job.episodes:
        to_average["turns_mean"] = values_of(rollouts, "turns")
    finish_reasons = rollouts["finish_reason"].to_pylist()
    to_average["truncated_fraction"] = [reason == "length" for reason in finish_reasons]
    means = {f"eval/{name}": fmean(some) if some else None for name, some in to_average.items()}
    held_out = job.algorithm.held_out_metric
    if held_out:
        has_tokens = any(to_average["response_len_mean"])
        means[held_out] = OF_LOGPROBS[held_out](rollouts) if has_tokens else None
    return means


def _of_rewards(rollouts: pa.Table, job: Job) -> dict[str, Sequence[float]]:
    """Returns the values to average for each metric that comes from rewards."""
    assert job.eval
    groups = _passes_by_group(rollouts, job)
    to_average: dict[str, Sequence[float]] = {"reward_mean": values_of(rollouts, "reward")}
    for k in job.eval.ks:
        to_average[f"pass_at_{k}"] = [
            pass_at(k, len(passes), sum(passes)) for passes in groups if len(passes) >= k
        ]
    for name in job.reward_names:
        to_average[f"{name}/mean"] = values_of(rollouts, score_column(name))
    to_average["unscored_fraction"] = rollouts["reward"].is_null().to_pylist()
    return to_average


def _passes_by_group(rollouts: pa.Table, job: Job) -> list[list[bool]]:
    """Returns, for each group, whether each of its scored rollouts passed."""
    passes: dict[int, list[bool]] = {}
    for group, passed in zip(rollouts["group"].to_pylist(), passes_of(rollouts, job), strict=True):
        if passed is not None:
            passes.setdefault(group, []).append(passed)
    return list(passes.values())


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
