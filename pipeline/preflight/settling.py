"""Turns what a job gives in terms of its data, such as epochs, into plain numbers."""

import math
from fractions import Fraction

from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.data.mix import sources_of
from rollq.pipeline.inputs import Inputs
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from rollq.schemas.sections.evaluation import EvalConfig
from rollq.schemas.sections.generate import GenerateConfig

# What a job whose responses come from its data has for the keys of sampling.
NO_SAMPLING: dict[str, dict[str, object]] = {
    "generate": {
        "engine": "transformers",
        "rollouts_per_prompt": 1,
        "temperature": 1.0,
        "top_k": 0,
        "top_p": 1.0,
        "stop": [],
        "tensor_parallel_size": 1,
    },
    "eval": {"rollouts_per_prompt": 1}
    | dict.fromkeys(("max_new_tokens", "temperature", "top_k", "top_p", "pass_at")),
}
DEFAULTS = {"generate": GenerateConfig(), "eval": EvalConfig()}


def without_sampling(inputs: Inputs) -> Job:
    """Returns a job that samples nothing without its settings for sampling, and notes those."""
    job = inputs.job
    if job.algorithm.samples_responses:
        return job
    changes = {name: keys for name, keys in NO_SAMPLING.items() if getattr(job, name)}
    unused = [
        f"{name}.{key}"
        for name, keys in changes.items()
        for key, value in keys.items()
        if getattr(getattr(job, name), key) not in (value, getattr(DEFAULTS[name], key))
    ]
    if unused:
        findings = inputs.read_findings()
        findings.notes["not_sampled"] = (
            f"{', '.join(unused)}: not used, as {job.algorithm.type} takes its responses from the "
            "data. Leave out what is about sampling."
        )
        inputs.write_findings(findings)
    return job.replace(**changes)


def _with_room_for_responses(inputs: Inputs) -> Job:
    """Returns the job with the limit that its data's responses were measured to need, if any."""
    job = inputs.job
    measured = inputs.read_findings().response_tokens
    if measured is None or "max_new_tokens" in job.generate.model_fields_set:
        return job
    return job.replace(generate={"max_new_tokens": measured})


def settled(inputs: Inputs) -> Job:
    """Returns a job whose rows have been checked, with its lengths in steps and tokens."""
    job = _with_room_for_responses(inputs)
    dataset = Dataset(inputs.train_file)
    for source in sources_of(inputs, dataset, held_out=False):
        if not source.indices:
            raise InputError(
                f"data.train: every row of '{source.name}' was held out or dropped. Add rows, "
                "lower data.eval_split or remove the source."
            )
    train = job.train
    if train.epochs is not None:
        steps = _part_of(Fraction(len(dataset), train.prompts_per_step), train.epochs)
        job = job.replace(train={"steps": steps, "epochs": None})
    if train.warmup_fraction is not None:
        warmup_steps = _part_of(job.train.steps, train.warmup_fraction)
        job = job.replace(train={"warmup_steps": warmup_steps, "warmup_fraction": None})
    return job


def _part_of(steps: Fraction | int, factor: float) -> int:
    """Multiplies and rounds up, by the number as it was written: 0.07 of 100 is 7, and not 8."""
    return math.ceil(steps * Fraction(str(factor)))
