"""Filters and penalises a step's rollouts, before any algorithm sees them."""

import statistics
from collections.abc import Sequence

from rollq.pipeline.algorithms.samples import Sample, by_group
from rollq.pipeline.metrics.statistics import rewards_differ
from rollq.schemas.job import Job
from rollq.schemas.metrics import Metrics


def apply_filters(samples: Sequence[Sample], job: Job, groups_before: int = 0) -> Metrics:
    """Applies the job's filters and length penalty to the samples, and returns their metrics.

    Dynamic sampling has kept `groups_before` groups of the step's earlier samples.
    """
    metrics: Metrics = {}
    # Before the length penalty, by which the rewards of nearly every group would differ.
    if job.algorithm.sampling_rounds > 1:
        metrics |= _keep_informative_groups(samples, job.train.prompts_per_step, groups_before)
    if job.algorithm.overlong_buffer:
        metrics |= _penalise_length(samples, job)
    if job.algorithm.overlong_filter:
        for sample in samples:
            if sample.truncated:
                sample.leave_out()
    return metrics


def _keep_informative_groups(samples: Sequence[Sample], wanted: int, before: int) -> Metrics:
    """Keeps the first `wanted` groups whose rewards differ, and leaves the rest out of the loss."""
    groups = by_group(samples)
    kept = 0
    for group in groups:
        if before + kept < wanted and rewards_differ(sample.reward for sample in group):
            kept += 1
        else:
            for sample in group:
                sample.leave_out()
    return {"generate/rounds": len(groups) / wanted, "update/groups": kept}


def _penalise_length(samples: Sequence[Sample], job: Job) -> Metrics:
    """Lowers each reward by how far its response reaches into the buffer before the limit."""
    longest = job.generate.max_new_tokens
    buffer = job.algorithm.overlong_buffer * longest
    longest_unpenalised = longest - buffer
    penalties = []
    for sample in samples:
        excess = max(0.0, int(sample.action_mask.sum()) - longest_unpenalised)
        penalty = job.algorithm.overlong_penalty * excess / buffer
        penalties.append(penalty)
        sample.length_penalty = penalty
        if sample.reward is not None:
            sample.reward -= penalty
    return {"update/length_penalty": statistics.fmean(penalties)}
