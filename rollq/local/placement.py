"""Decides which workers `rollq run` and `rollq up` start, and on which GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollq.schemas.job import Job

# With fewer GPUs than this, a reward model shares a sampler's GPU.
GPUS_FOR_OWN_REWARD_DEVICE = 4


@dataclass(frozen=True)
class Place:
    """A worker to start: the stages that it serves, and its GPUs."""

    name: str
    # With commas between them, as `--stages` takes them.
    stages: str
    # None for all the GPUs that this process sees.
    gpus: Sequence[str] | None = None
    ranks: int = 1

    def __str__(self) -> str:
        return f"{self.stages} on GPU {','.join(self.gpus or ())}"


def place_for_job(gpus: Sequence[str], job: Job) -> list[Place]:
    """Places the workers for one job, with no more samplers than it can keep busy."""
    return place_workers(
        gpus,
        job.generate.tensor_parallel_size,
        most_samplers=job.batches_per_step * (job.train.staleness + 1),
        has_reward_model=any(reward.type == "model" for reward in job.rewards),
    )


def place_workers(
    gpus: Sequence[str],
    gpus_per_sampler: int = 1,
    most_samplers: int | None = None,
    has_reward_model: bool = False,
) -> list[Place]:
    """Shares out the GPUs: half train, as that takes the most memory, and the others sample."""
    if len(gpus) <= gpus_per_sampler:
        # One process, and so one copy of the policy and all cores.
        return [Place("policy", "generate,logprob,update"), Place("reward", "reward")]
    ranks = min(len(gpus) // 2, len(gpus) - gpus_per_sampler)
    remaining = gpus[ranks:]
    gpus_for_sampling = len(remaining)
    if has_reward_model and len(gpus) >= GPUS_FOR_OWN_REWARD_DEVICE:
        gpus_for_sampling -= 1
    samplers = max(1, gpus_for_sampling // gpus_per_sampler)
    if most_samplers:
        samplers = min(samplers, most_samplers)
    places = [Place("update", "update", gpus[:ranks], ranks)]
    for index in range(samplers):
        start = index * gpus_per_sampler
        own_gpus = remaining[start : start + gpus_per_sampler]
        places.append(Place(f"sampler-{index + 1}", "generate,logprob", own_gpus))
    places.append(Place("reward", "reward", gpus[-1:]))
    return places
