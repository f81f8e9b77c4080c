"""What happens to a step's rollouts before any algorithm sees them."""

import statistics
from collections.abc import Sequence

from rollq.pipeline.algorithms.samples import Sample, by_group
from rollq.pipeline.metrics.statistics import rewards_differ
from rollq.schemas.job import Job
from rollq.schemas.metrics import Metrics


def apply_filters(samples: Sequence[Sample], job: Job) -> Metrics:
    metrics: Metrics = {}
    # Before the length penalty, by which the rewards of nearly every group would differ.
    if job.algorithm.sampling_rounds > 1:
        metrics |= _keep_informative_groups(samples, job.train.prompts_per_step)
    if job.algorithm.overlong_buffer:
        metrics |= _penalise_length(samples, job)
    for sample in samples:
        if job.algorithm.overlong_filter and sample.truncated:
            sample.leave_out()
    return metrics


def _keep_informative_groups(samples: Sequence[Sample], wanted: int) -> Metrics:
    groups, kept = by_group(samples), 0
    for group in groups:
        if kept < wanted and rewards_differ(sample.reward for sample in group):
            kept += 1
        else:
            for sample in group:
                sample.leave_out()
    return {"generate/rounds": len(groups) / wanted, "update/groups": kept}


def _penalise_length(samples: Sequence[Sample], job: Job) -> Metrics:
    longest = job.generate.max_new_tokens
    buffer, penalties = job.algorithm.overlong_buffer * longest, []
    for sample in samples:
        excess = max(0.0, len(sample.tokens.response) - (longest - buffer))
        penalties.append(job.algorithm.overlong_penalty * excess / buffer)
        if sample.reward is not None:
            sample.reward -= penalties[-1]
    return {"update/length_penalty": statistics.fmean(penalties)}
