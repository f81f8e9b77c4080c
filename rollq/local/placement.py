"""Which workers `rollq run` and `rollq up` start, and on which GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollq.schemas.job import Job

# With fewer, a reward model shares a sampler's GPU.
GPUS_FOR_OWN_REWARD_DEVICE = 4


@dataclass(frozen=True)
class Place:
    name: str
    stages: str
    # None for all that this process sees.
    gpus: Sequence[str] | None = None
    ranks: int = 1

    def __str__(self) -> str:
        return f"{self.stages} on GPU {','.join(self.gpus or ())}"


def place_for_job(gpus: Sequence[str], job: Job) -> list[Place]:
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
    """Half of the GPUs train, as that takes the most memory, and the others sample."""
    if len(gpus) <= gpus_per_sampler:
        # One process, and so one copy of the policy and all cores.
        return [Place("policy", "generate,logprob,update"), Place("reward", "reward")]
    ranks = min(len(gpus) // 2, len(gpus) - gpus_per_sampler)
    rest = gpus[ranks:]
    spared = has_reward_model and len(gpus) >= GPUS_FOR_OWN_REWARD_DEVICE
    count = min(max(1, (len(rest) - spared) // gpus_per_sampler), most_samplers or len(rest))
    samplers = [
        Place(
            f"sampler-{n + 1}", "generate,logprob", rest[n * gpus_per_sampler :][:gpus_per_sampler]
        )
        for n in range(count)
    ]
    return [
        Place("update", "update", gpus[:ranks], ranks),
        *samplers,
        Place("reward", "reward", gpus[-1:]),
    ]
