"""Checks a job against its files, and copies them, so that later edits cannot change it."""

import contextlib
import functools
import shutil
from collections.abc import Callable
from pathlib import Path

from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.engines.choice import possible_engine
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight.check_model import Review, check_model
from rollq.pipeline.preflight.check_sizes import check_evaluation_size, check_sizes
from rollq.pipeline.preflight.copy_model import copy_adapter, copy_model
from rollq.pipeline.preflight.gather_environment import gather_environment
from rollq.pipeline.preflight.rows.ingest import ingest
from rollq.pipeline.preflight.settling import settled, without_sampling
from rollq.pipeline.preflight.sharing import ALONE, Checks, link_or_copy
from rollq.pipeline.preflight.tuning import tuned_like
from rollq.pipeline.rewards.interface import Needs
from rollq.pipeline.rewards.process import LoadInterrupted, RewardProcess
from rollq.pipeline.system.code_copy import copy_code
from rollq.schemas.errors import InputError, RollqError
from rollq.schemas.job import Job
from rollq.schemas.limits import MAX_JOB_FILE_BYTES
from rollq.schemas.metrics import check_stop_rules
from rollq.schemas.sections.algorithms.own import OwnConfig
from rollq.schemas.sections.algorithms.teacher import TeacherModel
from rollq.schemas.sections.remote_rewards import JUDGE_FIELDS
from rollq.schemas.sections.reward_base import WithReferenceAnswer
from rollq.schemas.template import fields_of

# A Python reward's default, by what its calls hold. verl has 8 workers for rewards.
CONCURRENCY = {"single": 8, "awaited": 16}


def gather_inputs(
    job: Job,
    folder: Path,
    policy_from: Inputs | None = None,
    *,
    link_models: bool = False,
    review: Review | None = None,
    copy_source_files: Callable[[Path], None] | None = None,
    checks: Checks = ALONE,
) -> Job:
    """Copies a job's inputs into `folder`, and returns the job with all that it left open fixed.

    That is its columns, revisions, concurrency, batch split and engine. The quick checks come
    first, and all raise InputError. With `policy_from`, the model is copied from that job's inputs.
    For a `job:ID`, `copy_source_files` writes all of that job's model but its weights to a folder.
    """
    check_sizes(job)
    copy = functools.partial(
        _copy_inputs,
        policy_from=policy_from,
        link_models=link_models or checks.are_shared,
        copy_source_files=copy_source_files,
    )
    job = tuned_like(job, checks.run("copy", copy, Inputs(job, folder)))
    if job.environment:
        check_stop_rules(job, is_environment_known=True)
    is_branch = policy_from is not None
    return check_and_resolve(Inputs(job, folder), is_branch=is_branch, review=review, checks=checks)


def _copy_inputs(
    inputs: Inputs,
    policy_from: Inputs | None,
    link_models: bool,
    copy_source_files: Callable[[Path], None] | None,
) -> Job:
    """Copies a job's code, rows and models, and returns it with what was found out from them."""
    job, folder = inputs.job, inputs.folder
    needs = [_find_needs(inputs, index) for index in range(len(job.rewards))]
    inputs = Inputs(gather_environment(inputs, needs), folder)
    # The environment's own reward reads nothing of a row.
    needs += [Needs()] * (len(inputs.job.rewards) - len(needs))
    job = ingest(inputs, needs)
    algorithm = job.algorithm
    if isinstance(algorithm, OwnConfig):
        target = inputs.algorithm_folder
        copy_code(algorithm.type, algorithm.include, "algorithm.type", target, as_a_script=True)
    fields = job.as_fields()
    if copy_source_files:
        copy_source_files(inputs.model_folder)
    fields["model"]["revision"] = _copy_policy(inputs, policy_from, link=link_models)
    teacher = algorithm.taught_by
    if isinstance(teacher, TeacherModel):
        fields["algorithm"]["teacher"]["revision"] = copy_model(
            teacher.path,
            teacher.revision,
            "algorithm.teacher",
            inputs.teacher_folder,
            store_weights=teacher.store_weights,
            link=link_models,
        )
    if job.lora and inputs.is_four_bit and not policy_from:
        fields["model"]["quantize"] = "nf4"
    for index, reward in enumerate(job.rewards):
        if reward.type == "python" and reward.concurrency is None:
            fields["rewards"][index]["concurrency"] = CONCURRENCY.get(needs[index].calls, 1)
        if reward.type == "model":
            key = f"rewards.{index}.model"
            target = inputs.reward_folder(index)
            fields["rewards"][index]["revision"] = copy_model(
                reward.model,
                reward.revision,
                key,
                target,
                store_weights=reward.store_weights,
                link=link_models,
            )
    return Job.model_validate(fields)


def check_and_resolve(
    inputs: Inputs, *, is_branch: bool, review: Review | None = None, checks: Checks = ALONE
) -> Job:
    """Checks a job whose inputs have been copied, and returns it with its last settings fixed."""
    check_sizes(inputs.job)  # A branch that keeps its parent's files starts here.
    job = without_sampling(inputs)
    job = job.replace(generate={"prompts_per_batch": job.prompts_per_batch})
    template_file = job.data.chat_template_file
    if template_file:
        job = job.replace(data={"chat_template": _read_chat_template(Path(template_file))})
    inputs = Inputs(job, inputs.folder)
    check_model(inputs, is_branch, review, checks)
    job = settled(inputs)
    if inputs.read_findings().template_ending is None:
        # Only a chat template takes the other parts. A note has named them.
        parts = {part: column for part, column in job.data.prompt_parts.items() if part == "input"}
        job = job.replace(data={"prompt_parts": parts})
    if job.eval:
        rows = len(Dataset(inputs.eval_file))
        job = job.replace(eval={"prompts": min(job.eval.prompts or rows, rows)})
        check_evaluation_size(job)
    return job.replace(generate={"engine": possible_engine(inputs)})


def _copy_policy(inputs: Inputs, source: Inputs | None, *, link: bool) -> str | None:
    """Copies the policy and any adapter that it starts from, and returns its revision."""
    job = inputs.job
    if source:
        copy = link_or_copy if link else shutil.copyfile
        shutil.copytree(source.model_folder, inputs.model_folder, copy_function=copy)
        if source.has_adapter:
            copy_adapter(str(source.adapter_folder), inputs.adapter_folder)
        _inherit_model_findings(inputs, source)
        return job.model.revision
    if job.lora and job.lora.adapter:
        copy_adapter(job.lora.adapter, inputs.adapter_folder)
    if job.model.source_job:
        return None
    return copy_model(
        job.model.path,
        job.model.revision,
        "model",
        inputs.model_folder,
        store_weights=job.model.store_weights,
        link=link,
    )


def _inherit_model_findings(inputs: Inputs, source: Inputs) -> None:
    inherited = source.read_findings()
    findings = inputs.read_findings()
    findings.model = inherited.model
    findings.notes |= {
        kind: note for kind, note in inherited.notes.items() if kind.startswith("model_")
    }
    inputs.write_findings(findings)


def _read_chat_template(file: Path) -> str:
    try:
        is_small = file.stat().st_size < MAX_JOB_FILE_BYTES
        text = file.read_text(encoding="utf-8-sig") if is_small else ""
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"data.chat_template: cannot read {file}: {getattr(error, 'strerror', error)}. Name a "
            "UTF-8 file, or write the template itself."
        ) from None
    if "{" not in text:
        raise InputError(f"data.chat_template: {file} is no Jinja template. Name one.")
    return text


def _find_needs(inputs: Inputs, index: int) -> Needs:
    """Finds what a reward reads of a row. For a user's function, that copies and loads its code."""
    reward = inputs.job.rewards[index]
    if reward.type == "judge":
        fields = fields_of(reward.template)
        columns = [name for name in fields if name not in JUDGE_FIELDS]
        return Needs(
            reference_answer="required" if "answer" in fields else "no", in_every_row=columns
        )
    if reward.type != "python":
        return Needs(
            reference_answer="required" if isinstance(reward, WithReferenceAnswer) else "no"
        )
    key = f"rewards.{index}.function"
    folder = inputs.reward_folder(index)
    copy_code(reward.function, reward.include, key, folder)
    try:
        return _load_once(inputs, index, key)
    except InputError as with_package:
        # A scorer in a checkout of verl needs none of that package, or the installed one.
        copied = set(folder.rglob("*.py"))
        shutil.rmtree(folder, ignore_errors=True)
        copy_code(reward.function, reward.include, key, folder, as_a_script=True)
        if set(folder.rglob("*.py")) == copied:
            raise
        return _load_once(inputs, index, f"{with_package} Without its package")


def _load_once(inputs: Inputs, index: int, key: str) -> Needs:
    with contextlib.closing(RewardProcess(inputs, index)) as process:
        try:
            return process.start()
        except (RollqError, LoadInterrupted) as error:
            raise InputError(f"{key}: {error}") from None
