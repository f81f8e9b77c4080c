"""Checks a job against its files, and copies them, so that later edits cannot change it."""

import contextlib
import json
import shutil
from pathlib import Path

from rollq.pipeline.check_model import check_model
from rollq.pipeline.data.dataset import Dataset, write_dataset
from rollq.pipeline.engines.choice import possible_engine
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.files import copy_adapter, copy_model
from rollq.pipeline.rewards.functions import TRL_ARGUMENTS
from rollq.pipeline.rewards.process import RewardProcess
from rollq.pipeline.user_code import copy_code
from rollq.schemas.algorithms import OwnConfig
from rollq.schemas.errors import InputError, RollqError, suggest
from rollq.schemas.job import Job


def gather_inputs(job: Job, folder: Path, policy_from: Inputs | None = None) -> Job:
    """Fills the folder, and returns the job with its model revisions and batch split fixed.

    The quick checks come first, and raise InputError like the rest.
    """
    inputs = Inputs(job, folder)
    files = {"data.train": (job.data.train, inputs.train_file)}
    files |= {"data.eval": (job.data.eval, inputs.eval_file)} if job.data.eval else {}
    columns = {
        key: write_dataset(job, key, Path(source), copy) for key, (source, copy) in files.items()
    }
    inputs.columns_file.write_text(
        json.dumps(sorted(set().union(*columns.values()))), encoding="utf-8"
    )
    for index, reward in enumerate(job.rewards):
        if reward.type == "python":
            key = f"rewards.{index}.function"
            copy_code(reward.function, reward.include, key, inputs.reward_folder(index))
            _check_function(inputs, index, key, columns)
    if isinstance(own := job.algorithm, OwnConfig):
        copy_code(own.type, own.include, "algorithm.type", inputs.algorithm_folder)
    fields = job.model_dump()
    fields["model"]["revision"] = _copy_policy(inputs, policy_from)
    for index, reward in enumerate(job.rewards):
        if reward.type == "model":
            key, target = f"rewards.{index}.model", inputs.reward_folder(index)
            fields["rewards"][index]["revision"] = copy_model(
                reward.model, reward.revision, key, target
            )
    return check_and_resolve(Inputs(Job.model_validate(fields), folder))


def check_and_resolve(inputs: Inputs) -> Job:
    """For a folder that is full."""
    job = inputs.job.replace(generate={"prompts_per_batch": inputs.job.prompts_per_batch})
    if job.eval:
        rows = len(Dataset(inputs.eval_file))
        job = job.replace(eval={"prompts": min(job.eval.prompts or rows, rows)})
    check_model(inputs := Inputs(job, inputs.folder))
    return job.replace(generate={"engine": possible_engine(inputs)})


def _copy_policy(inputs: Inputs, source: Inputs | None) -> str | None:
    """Returns its revision."""
    job = inputs.job
    if source:
        shutil.copytree(source.model_folder, inputs.model_folder, copy_function=shutil.copyfile)
        if source.has_adapter:
            copy_adapter(str(source.adapter_folder), inputs.adapter_folder)
        return job.model.revision
    if job.lora and job.lora.adapter:
        copy_adapter(job.lora.adapter, inputs.adapter_folder)
    return copy_model(job.model.path, job.model.revision, "model", inputs.model_folder)


def _check_function(
    inputs: Inputs, index: int, key: str, columns_by_file: dict[str, set[str]]
) -> None:
    with contextlib.closing(RewardProcess(inputs, index)) as process:
        try:
            required = process.start()
        except RollqError as error:
            raise InputError(f"{key}: {error}") from None
    for file_key, columns in columns_by_file.items():
        for argument in sorted(set(required) - columns):
            raise InputError(
                f"{key}: it takes '{argument}', which is no column of {file_key}. "
                + suggest(argument, [*TRL_ARGUMENTS, *columns])
            )
