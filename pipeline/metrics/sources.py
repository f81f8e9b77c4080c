"""Tells which rollouts pass, and computes a step's statistics for each source of a mix."""

import pyarrow as pa
import pyarrow.compute as pc

from rollq.schemas.job import Job
from rollq.schemas.metrics import Metrics
from rollq.schemas.rollouts import response_lengths, score_column


def pass_scores(rollouts: pa.Table, job: Job) -> pa.ChunkedArray:
    """Returns the score by which each rollout passes or not, which is null if it has none."""
    first, *later = (rollouts[score_column(name)] for name in job.pass_rewards)
    if not later:
        return first
    # A later reward must not stand in for one that failed.
    return pc.if_else(rollouts["reward"].is_valid(), pc.coalesce(first, *later), None)


def passes_of(rollouts: pa.Table, job: Job) -> list[bool | None]:
    """Returns whether each rollout passes, or None where it has no score."""
    return list(pc.greater_equal(pass_scores(rollouts, job), job.pass_threshold).to_pylist())


def from_source(rollouts: pa.Table, name: str) -> pa.Table:
    return rollouts.filter(pc.equal(rollouts["source"], name))


def source_metrics(rollouts: pa.Table, job: Job) -> Metrics:
    """Computes the `source_SOURCE/` metrics. A mean is None where a source gave no rollout."""
    if not job.data.train_names:
        return {}
    # Without the tokens, which would be copied for each source.
    outline = rollouts.select(["source", "group", "reward"])
    outline = outline.append_column("length", pa.array(response_lengths(rollouts)))
    means = {"response_len_mean": "length"}
    if job.rewards:
        outline = outline.append_column("passed", pa.array(passes_of(rollouts, job), pa.bool_()))
        means |= {"reward_mean": "reward", "pass_rate": "passed"}
    metrics: Metrics = {}
    for name in job.data.train_names:
        own = from_source(outline, name)
        metrics[f"source_{name}/prompts"] = len(own["group"].unique())
        for metric, column in means.items():
            metrics[f"source_{name}/{metric}"] = pc.mean(own[column]).as_py()
    return metrics
