"""Refuses a job whose sizes no worker could survive.

These are no bounds of the job file's keys, as a job that is already stored must still open.
"""

import math

from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from rollq.schemas.limits import MAX_BATCH_ROLLOUTS, MAX_BY_KEY, MAX_STEP_ROLLOUTS


def check_sizes(job: Job) -> None:
    """Refuses a key, a step or a batch that is too large."""
    for key, most in MAX_BY_KEY.items():
        section, _, name = key.partition(".")
        value = getattr(getattr(job, section), name, None)
        if value is not None and value > most:
            raise InputError(f"{key}: no worker could run that. Set it to at most {most:,}.")
    group = {"generate.rollouts_per_prompt": job.generate.rollouts_per_prompt}
    step = {"train.prompts_per_step": job.train.prompts_per_step, **group}
    if job.algorithm.sampling_rounds > 1:
        step["algorithm.sampling_rounds"] = job.algorithm.sampling_rounds
    _check_rollouts("a step", step, MAX_STEP_ROLLOUTS)
    batch_prompts = min(job.prompts_per_batch, job.train.prompts_per_step)
    batch = {"generate.prompts_per_batch": batch_prompts, **group}
    _check_rollouts("a batch", batch, MAX_BATCH_ROLLOUTS)


def check_evaluation_size(job: Job) -> None:
    """Refuses an evaluation that is too large, once its prompts have been counted."""
    assert job.eval
    assert job.eval.prompts
    factors = {
        "eval.prompts": job.eval.prompts,
        "eval.rollouts_per_prompt": job.eval.rollouts_per_prompt,
    }
    _check_rollouts("an evaluation", factors, MAX_STEP_ROLLOUTS)


def _check_rollouts(what: str, factors: dict[str, int], most: int) -> None:
    rollouts = math.prod(factors.values())
    if rollouts > most:
        raise InputError(
            f"{', '.join(factors)}: together they make {what} of {rollouts:,} rollouts, and the "
            f"most is {most:,}. Lower one of them."
        )
