"""Checks a job against its files, and copies them, so that later edits cannot change it."""

import contextlib
import shutil
from pathlib import Path

from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.engines.choice import possible_engine
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight.check_model import check_model
from rollq.pipeline.preflight.copy_model import copy_adapter, copy_model
from rollq.pipeline.preflight.ingest import ingest
from rollq.pipeline.rewards.interface import Needs
from rollq.pipeline.rewards.process import RewardProcess
from rollq.pipeline.system.user_code import copy_code
from rollq.schemas.errors import InputError, RollqError
from rollq.schemas.job import Job
from rollq.schemas.limits import MAX_JOB_FILE_BYTES
from rollq.schemas.sections.algorithms import OwnConfig
from rollq.schemas.sections.rewards import JUDGE_FIELDS, WithGold
from rollq.schemas.template import fields_of


def gather_inputs(
    job: Job, folder: Path, policy_from: Inputs | None = None, link_models: bool = False
) -> Job:
    """Fills the folder, and returns the job with its columns, revisions and batch split fixed.

    The quick checks come first, and raise InputError like the rest.
    """
    inputs = Inputs(job, folder)
    job = ingest(inputs, [_needs(inputs, index) for index in range(len(job.rewards))])
    if isinstance(own := job.algorithm, OwnConfig):
        copy_code(own.type, own.include, "algorithm.type", inputs.algorithm_folder)
    fields = job.model_dump()
    fields["model"]["revision"] = _copy_policy(inputs, policy_from, link_models)
    for index, reward in enumerate(job.rewards):
        if reward.type == "model":
            key, target = f"rewards.{index}.model", inputs.reward_folder(index)
            fields["rewards"][index]["revision"] = copy_model(
                reward.model, reward.revision, key, target, link_models
            )
    return check_and_resolve(Inputs(Job.model_validate(fields), folder))


def check_and_resolve(inputs: Inputs) -> Job:
    """For a folder that is full."""
    job = inputs.job.replace(generate={"prompts_per_batch": inputs.job.prompts_per_batch})
    if file := job.data.chat_template_file:
        job = job.replace(data={"chat_template": _read_chat_template(Path(file))})
    check_model(inputs := Inputs(job, inputs.folder))
    if job.eval:
        rows = len(Dataset(inputs.eval_file))
        job = job.replace(eval={"prompts": min(job.eval.prompts or rows, rows)})
    return job.replace(generate={"engine": possible_engine(inputs)})


def _copy_policy(inputs: Inputs, source: Inputs | None, link: bool) -> str | None:
    """Returns its revision."""
    job = inputs.job
    if source:
        shutil.copytree(source.model_folder, inputs.model_folder, copy_function=shutil.copyfile)
        if source.has_adapter:
            copy_adapter(str(source.adapter_folder), inputs.adapter_folder)
        return job.model.revision
    if job.lora and job.lora.adapter:
        copy_adapter(job.lora.adapter, inputs.adapter_folder)
    return copy_model(job.model.path, job.model.revision, "model", inputs.model_folder, link)


def _read_chat_template(file: Path) -> str:
    try:
        text = (
            file.read_text(encoding="utf-8-sig") if file.stat().st_size < MAX_JOB_FILE_BYTES else ""
        )
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"data.chat_template: cannot read {file}: {getattr(error, 'strerror', error)}. Name a "
            "UTF-8 file, or write the template itself."
        ) from None
    if "{" not in text:
        raise InputError(f"data.chat_template: {file} is no Jinja template. Name one.")
    return text


def _needs(inputs: Inputs, index: int) -> Needs:
    """Copies and loads a reward's code, if it has any, to learn that."""
    reward, key = inputs.job.rewards[index], f"rewards.{index}.function"
    if reward.type == "judge":
        fields = fields_of(reward.template)
        return Needs("answer" in fields, [name for name in fields if name not in JUDGE_FIELDS])
    if reward.type != "python":
        return Needs(gold=isinstance(reward, WithGold))
    copy_code(reward.function, reward.include, key, inputs.reward_folder(index))
    with contextlib.closing(RewardProcess(inputs, index)) as process:
        try:
            return process.start()
        except RollqError as error:
            raise InputError(f"{key}: {error}") from None
