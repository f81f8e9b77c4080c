"""Hides the settings that only steer training from the costly checks, which have no use for them.

A check cannot depend on what it is never shown, so jobs that differ only in these keys can share
its result. A key that is not listed here is shown, and so a new one costs time but nothing else.
"""

from collections.abc import Collection, Iterator
from typing import Any

from pydantic import ValidationError

from rollq.schemas.job import Job
from rollq.schemas.sections.algorithms.grpo import GrpoConfig

# By section. The job's own keys are under "".
TUNING_KEYS = {
    "": ("name", "seed", "checkpoint", "unit", "mlflow", "stop", "mute", "notify"),
    "train": (
        *("steps", "epochs", "prompts_per_step", "passes", "minibatches", "staleness"),
        *("learning_rate", "schedule", "warmup_steps", "warmup_fraction", "weight_decay"),
        *("adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm", "rounding", "recompute"),
        *("micro_batch_tokens", "activation_checkpointing"),
    ),
    "generate": ("rollouts_per_prompt", "prompts_per_batch", "temperature", "top_k", "top_p"),
    "algorithm": (
        *("beta", "kl_in", "target_kl", "kl_horizon", "entropy_bonus", "importance_cap"),
        *("epsilon_low", "epsilon_high", "ratio", "clipping", "aggregation", "advantage"),
        *("overlong_filter", "overlong_buffer", "overlong_penalty", "sampling_rounds"),
        *("gamma", "gae_lambda", "whiten", "value_weight", "value_clip", "critic_learning_rate"),
        *("normalise_each_reward", "teacher_weight", "loss", "nll_weight", "length_normalise"),
    ),
    "rewards": ("weight",),
    "lora": ("rank", "alpha"),
}

Fields = dict[str, Any]


def untuned(job: Job, but: Collection[str] = ()) -> Job:
    """Returns the job with defaults for its tuning keys, `but` for those named with dots."""
    fields = job.as_fields()
    for section, keys in _keys_of(job).items():
        hidden = [key for key in keys if f"{section}.{key}".lstrip(".") not in but]
        for part in _parts(fields, section):
            for key in hidden:
                part.pop(key, None)
    try:
        return Job.model_validate(fields)
    except ValidationError:
        return job  # The defaults do not go with its other keys.


def tuned_like(original: Job, resolved: Job) -> Job:
    """Puts a job's tuning keys back into what a check has made of its untuned copy."""
    given = original.as_fields()
    fields = resolved.as_fields()
    for section, keys in _keys_of(original).items():
        # An environment may have added a reward at the end.
        for source, target in zip(_parts(given, section), _parts(fields, section), strict=False):
            target.update({key: source[key] for key in keys if key in source})
    return Job.model_validate(fields)


def _keys_of(job: Job) -> dict[str, tuple[str, ...]]:
    keys: dict[str, tuple[str, ...]] = dict(TUNING_KEYS)
    if isinstance(job.algorithm, GrpoConfig):
        # Within this family, a type is only a preset of the other keys.
        keys["algorithm"] += ("type",)
    if job.train.steps == 0:
        # That is no length, but makes it a job that only evaluates.
        del keys["train"]
    return keys


def _parts(fields: Fields, section: str) -> Iterator[Fields]:
    """Yields a section's fields, or those of each of its entries. One that is left out has none."""
    part = fields.get(section) if section else fields
    if isinstance(part, list):
        yield from part
    elif part is not None:
        yield part
