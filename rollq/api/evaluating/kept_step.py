"""Describes the evaluation of a stored job's step, with the rows and the code that it has stored.

The user's own files may have changed since, or be on another machine, or never have existed.
"""

import contextlib
from pathlib import Path
from typing import Any

from rollq.api.evaluating.settings import keep_pass_reward
from rollq.api.lookup import Lookup
from rollq.api.parents import pin_step
from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.data.mix import sources_of
from rollq.pipeline.data.readers.memory_rows import StoredRows
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight.settling import NO_SAMPLING
from rollq.schemas.errors import InputError
from rollq.schemas.given import Given
from rollq.schemas.job_file import is_overridden
from rollq.schemas.sections.algorithms.teacher import TeacherModel
from rollq.schemas.sections.model import JOB_PREFIX, JobStep
from rollq.workers.lifecycle.export import chosen_step
from rollq.workers.plan.state import JobState


def fields_for_step(
    lookup: Lookup, wanted: JobStep, overrides: list[str], given: Given, files: contextlib.ExitStack
) -> dict[str, Any]:
    """Returns the fields of a job that is the stored one, with that step as its model.

    They name what is added to `given`, and folders that stay open until `files` is closed.
    """
    if is_overridden("data.eval_split", overrides):
        raise InputError("data.eval_split: a job's rows were split at submit. Name data.eval.")
    found = lookup.find(wanted.job_id)
    state = found.state
    step = _step_of(state, wanted)
    if step:
        pin_step(lookup, state.id, step)  # A job that trains would soon delete it.
    job = found.job_store.read_job(state)
    needs_weights = not step or isinstance(job.algorithm.taught_by, TeacherModel)
    inputs = files.enter_context(found.job_store.inputs(state, weights=needs_weights))

    fields = job.as_fields()
    fields["train"]["steps"] = 0
    fields["eval"] = fields["eval"] or {}
    if not any(override.startswith("rewards") for override in overrides):
        keep_pass_reward(job, fields)
    if step:
        # That is the model as it is exported, with any adapter merged.
        fields["model"] |= {"path": f"{JOB_PREFIX}{state.id}@{step}", "revision": None}
        fields["model"] |= {"store_weights": False, "quantize": None}
        fields["lora"] = None
    else:
        _use_stored_start(fields, inputs)
    _use_stored_models(fields, inputs)
    _use_stored_rows(fields, inputs, given, origin=f"<{state.id}>")
    if any(override.startswith("data.eval") for override in overrides):
        fields["eval"]["prompts"] = None  # It had been set to the number of the job's own.
    if not job.algorithm.samples_responses and is_overridden("algorithm.type", overrides):
        # These were set for responses that come from the data.
        for key in (*NO_SAMPLING["generate"], "max_new_tokens", "prompts_per_batch"):
            fields["generate"].pop(key, None)
    given.stored_code = _stored_code(inputs, overrides)
    return fields


def _step_of(state: JobState, wanted: JobStep) -> int:
    """Returns the step to evaluate, which by default is the latest. 0 is the job's start."""
    if not state.steps:
        raise InputError(f"{state.id} only evaluates. `rollq status {state.id}` shows its result.")
    if wanted.step in (0, state.first_step):
        if state.lacks_model or state.first_step:
            raise InputError(f"{state.id} starts from {state.parent}. Evaluate that.")
        return 0
    if not state.kept_steps:
        raise InputError(f"{state.id} has finished no step. To evaluate its start, add @0.")
    return chosen_step(state, wanted.step)


def _use_stored_start(fields: dict[str, Any], inputs: Inputs) -> None:
    if not inputs.job.model.revision:
        fields["model"]["path"] = str(inputs.model_folder)
    if inputs.has_adapter:
        fields["lora"]["adapter"] = str(inputs.adapter_folder)


def _use_stored_models(fields: dict[str, Any], inputs: Inputs) -> None:
    """Names the job's copy of each local reward model and teacher. The hub's are pinned."""
    job = inputs.job
    for index, reward in enumerate(job.rewards):
        if reward.type == "model" and not reward.revision:
            fields["rewards"][index]["model"] = str(inputs.reward_folder(index))
    teacher = job.algorithm.taught_by
    if isinstance(teacher, TeacherModel) and not teacher.revision:
        fields["algorithm"]["teacher"]["path"] = str(inputs.teacher_folder)


def _use_stored_rows(fields: dict[str, Any], inputs: Inputs, given: Given, origin: str) -> None:
    """Names the job's held-out rows, or its training rows if it has none."""
    data = inputs.job.data
    held_out = inputs.job.eval is not None
    dataset = Dataset(inputs.eval_file if held_out else inputs.train_file)
    entries = [
        {"name": name, "path": given.add(StoredRows(dataset, indices), origin, name)}
        for name, indices, _share in sources_of(inputs, dataset, held_out=held_out)
        if indices
    ]
    has_names = data.eval_names if held_out else data.train_names
    source = entries if has_names else entries[0]["path"]
    fields["data"] |= {"train": source, "eval": source if held_out else None, "eval_split": None}


def _stored_code(inputs: Inputs, overrides: list[str]) -> dict[str, Path]:
    """Returns the folder of the code under each key that no override gives other code."""
    job = inputs.job
    folders = {"algorithm.type": inputs.algorithm_folder}
    for index in range(len(job.rewards)):
        folders[f"rewards.{index}.function"] = inputs.reward_folder(index)
    environment_keys = job.environment.code_names if job.environment else {}
    # An environment's code is one whole, as its parts share their modules.
    if not any(is_overridden(key, overrides) for key in environment_keys):
        folders |= dict.fromkeys(environment_keys, inputs.environment_folder)
    return {key: folder for key, folder in folders.items() if not is_overridden(key, overrides)}
