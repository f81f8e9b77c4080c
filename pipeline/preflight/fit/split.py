"""Shares a machine's GPUs out between training and sampling. It needs no torch."""

from typing import NamedTuple

from rollq.schemas.job import Job
from rollq.schemas.plans import plan_of

# With fewer GPUs than this, a reward model shares a sampler's GPU.
GPUS_FOR_OWN_REWARD_DEVICE = 4


class Split(NamedTuple):
    """The first GPUs have a rank each, the next the samplers, and the last any reward model."""

    ranks: int
    # With none, the worker that trains also samples, or nothing is sampled.
    samplers: int


def split_for_job(gpus: int, job: Job, ranks: int | None = None) -> Split:
    """Splits the GPUs for one job, with no more samplers than it can keep busy."""
    if gpus > 1 and not job.algorithm.samples_responses and plan_of(job) == "fused":
        return Split(ranks=gpus, samplers=0)
    return split_gpus(
        gpus,
        job.generate.tensor_parallel_size,
        most_samplers=job.batches_per_step * (job.train.staleness + 1),
        has_reward_model=any(reward.type == "model" for reward in job.rewards),
        ranks=ranks,
    )


def split_gpus(
    gpus: int,
    gpus_per_sampler: int = 1,
    most_samplers: int | None = None,
    has_reward_model: bool = False,
    ranks: int | None = None,
) -> Split:
    """Gives the update so many `ranks`, or by default half of the GPUs, and samplers the rest."""
    if gpus <= gpus_per_sampler:
        return Split(ranks=1, samplers=0)
    ranks = min(ranks or gpus // 2, gpus - gpus_per_sampler)
    gpus_for_sampling = gpus - ranks
    if has_reward_model and gpus >= GPUS_FOR_OWN_REWARD_DEVICE:
        gpus_for_sampling -= 1
    samplers = max(1, gpus_for_sampling // gpus_per_sampler)
    return Split(ranks, min(samplers, most_samplers or samplers))
