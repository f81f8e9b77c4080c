"""Decides which workers `rollq run` and `rollq up` start, and on which GPUs."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight.fit.split import Split, split_for_job, split_gpus
from rollq.pipeline.system.child import Child, ChildFailure
from rollq.schemas.job import Job

# The module that estimates a job's memory in a child process.
PLANNER = "rollq.pipeline.preflight.dry_run.memory"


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


def place_for_job(gpus: Sequence[str], job: Job, ranks: int | None = None) -> list[Place]:
    """Places the workers for one job, whose update gets so many ranks or half of the GPUs."""
    split = split_for_job(len(gpus), job, ranks)
    return _places(gpus, split, job.generate.tensor_parallel_size)


def place_workers(
    gpus: Sequence[str],
    gpus_per_sampler: int = 1,
    most_samplers: int | None = None,
    has_reward_model: bool = False,
) -> list[Place]:
    """Places the workers for jobs of unknown size: half of the GPUs train, the others sample."""
    split = split_gpus(len(gpus), gpus_per_sampler, most_samplers, has_reward_model)
    return _places(gpus, split, gpus_per_sampler)


def ranks_that_fit(inputs: Inputs, gpus: int, warn: Callable[[str], None]) -> int | None:
    """Returns the ranks that a job needs of so many GPUs here, and warns if it does not fit."""
    # Torch is half a gigabyte that this process would keep for the whole job.
    with contextlib.closing(Child(PLANNER, inputs.folder, os.environ)) as planner:
        try:
            ranks, shortfall = planner.call(
                "plan", job=inputs.job.model_dump(), folder=str(inputs.folder), gpus=gpus
            )
        except ChildFailure as failure:
            warn(f"The job's memory could not be estimated: {failure}")
            return None
    if shortfall:
        warn(f"{shortfall} It starts all the same. Ctrl-C stops it.")
    return int(ranks)


def _places(gpus: Sequence[str], split: Split, gpus_per_sampler: int) -> list[Place]:
    if not split.samplers and split.ranks > 1:
        update = Place("update", "update", gpus, split.ranks)
        return [update, Place("data", "generate,reward", gpus[-1:])]
    if not split.samplers:
        # One process, and so one copy of the policy and all cores.
        return [Place("policy", "generate,logprob,update"), Place("reward", "reward")]
    places = [Place("update", "update", gpus[: split.ranks], split.ranks)]
    for index in range(split.samplers):
        start = split.ranks + index * gpus_per_sampler
        own_gpus = gpus[start : start + gpus_per_sampler]
        places.append(Place(f"sampler-{index + 1}", "generate,logprob", own_gpus))
    places.append(Place("reward", "reward", gpus[-1:]))
    return places
