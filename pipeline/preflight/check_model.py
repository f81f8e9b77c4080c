"""Checks that transformers can use a job's models and tokenizers, without loading the weights."""

import contextlib
import functools
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from subprocess import PIPE
from typing import IO, NamedTuple

from rollq.pipeline.data.columns import Row
from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight.settling import settled
from rollq.pipeline.preflight.sharing import ALONE, Checks
from rollq.pipeline.rewards.interface import made_up_rollout
from rollq.pipeline.system.process_group import ProcessGroup
from rollq.pipeline.system.processes import PYTHON, spawn
from rollq.schemas.errors import InputError, RollqError, describe
from rollq.schemas.job import Job
from rollq.schemas.sections.algorithms.own import OwnConfig
from rollq.schemas.sections.algorithms.teacher import Teacher, TeacherServer


class Review(NamedTuple):
    """How far a job that is being submitted is examined for warnings."""

    tries_rewards: bool = True
    # Only then is it known here whether it fits in memory.
    runs_on_this_cpu: bool = False


def check_model(
    inputs: Inputs, is_branch: bool = False, review: Review | None = None, checks: Checks = ALONE
) -> None:
    """Raises InputError if the job's models, prompts or own algorithm cannot be used.

    A branch's checkpoint is not examined again, as it must be loaded the way its parent's was.
    The `review` is made here, as it needs the tokenizer too.
    """
    # Torch is half a gigabyte that `rollq run` would keep for the whole job, and never use.
    has_torch = "torch" in sys.modules
    runs_user_code = isinstance(inputs.job.algorithm, OwnConfig)
    if (has_torch or checks.are_shared) and not runs_user_code:
        problem = _find_problem(inputs, is_branch, review, checks)
    else:
        problem = _find_problem_in_child(inputs, is_branch, review)
    if problem:
        raise InputError(problem)


def _find_problem_in_child(inputs: Inputs, is_branch: bool, review: Review | None) -> str | None:
    """Runs `_find_problem` in a child process, whose main program is this module."""
    command = [*PYTHON, "-m", __name__, str(inputs.folder), json.dumps([is_branch, review])]
    # Files, as a process that the user's algorithm starts would hold pipes open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        child = spawn(command, stdin=PIPE, stdout=output, stderr=errors, start_new_session=True)
        with contextlib.closing(ProcessGroup(child)):
            child.communicate(json.dumps(inputs.job.as_fields()).encode())
        if child.returncode:
            cause = _ending(errors)[-2000:] or f"its process died (status {child.returncode})."
            raise RollqError(f"checking the model failed: {cause}")
        problem: str | None = json.loads(_ending(output).splitlines()[-1])
    return problem


def _ending(file: IO[bytes]) -> str:
    """Reads the last MiB of what a child has printed."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - 2**20))
    return file.read().decode(errors="replace")


def _find_problem(
    inputs: Inputs, is_branch: bool, review: Review | None, checks: Checks = ALONE
) -> str | None:
    """Returns the message of the first check that fails, or None."""
    job = inputs.job
    try:
        with _as_input_error("model", job.model.path):
            checks.run("rows", _check_rows, inputs)
            inputs = Inputs(settled(inputs), inputs.folder)
            checks.run("policy", functools.partial(_check_policy, is_branch=is_branch), inputs)
        checks.run("other models", _check_other_models, inputs)
        if isinstance(job.algorithm, OwnConfig):
            from rollq.pipeline.algorithms.registry import load_algorithm

            load_algorithm(inputs)
        if review:
            from rollq.pipeline.preflight.dry_run.review import review_job

            review_job(inputs, review, checks)
    except InputError as error:
        return str(error)
    return None


def _check_rows(inputs: Inputs) -> None:
    """Checks the policy's tokenizer and chat template with the job's rows."""
    from rollq.pipeline.preflight.check_demonstrations import check_demonstrations
    from rollq.pipeline.preflight.check_episodes import check_episodes
    from rollq.pipeline.preflight.check_weights import check_language_model
    from rollq.pipeline.preflight.prompt_check import check_prompts
    from rollq.pipeline.preflight.tokenizer_files import mend_tokenizer

    job = inputs.job
    check_language_model(inputs.model_folder, "model", job.model.path)
    mend_tokenizer(inputs.model_folder, job.model.path, "model")
    check_prompts(inputs)
    if not job.algorithm.samples_responses:
        check_demonstrations(inputs)
    if job.episodes:
        check_episodes(inputs)


def _check_policy(inputs: Inputs, is_branch: bool) -> None:
    """Checks the policy's weights and its adapter."""
    from rollq.pipeline.preflight.check_weights import check_weights

    if not is_branch:
        check_weights(inputs)
    if inputs.job.lora:
        from rollq.pipeline.preflight.check_adapter import check_adapter

        check_adapter(inputs)


def _check_other_models(inputs: Inputs) -> None:
    """Checks the job's teacher and its reward models."""
    job = inputs.job
    if job.algorithm.taught_by:
        _check_teacher(inputs, job.algorithm.taught_by)
    for index, reward in enumerate(job.rewards):
        if reward.type == "model":
            _check_reward_model(inputs, index, reward.model, Dataset(inputs.train_file)[0])


def _check_teacher(inputs: Inputs, teacher: Teacher) -> None:
    from rollq.pipeline.preflight.check_teacher import check_teacher_model, check_teacher_server

    if isinstance(teacher, TeacherServer):
        check_teacher_server(inputs, teacher)
        return
    with _as_input_error("algorithm.teacher", teacher.path):
        check_teacher_model(inputs, teacher)


def _check_reward_model(inputs: Inputs, index: int, model: str, row: Row) -> None:
    """Tries a reward model's tokenizer on a made-up response to this row."""
    from rollq.pipeline.preflight.tokenizer_files import mend_tokenizer
    from rollq.pipeline.rewards.model_text import ModelText

    with _as_input_error(f"rewards.{index}.model", model):
        mend_tokenizer(inputs.reward_folder(index), model, f"rewards.{index}.model")
        rollout = made_up_rollout(row, "Yes.", [])
        ModelText(inputs, index).encode(rollout)


@contextlib.contextmanager
def _as_input_error(key: str, model: str) -> Iterator[None]:
    """Turns whatever transformers raises for a model into an InputError about the job's `key`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = describe(error).partition("\n")[0]
        raise InputError(
            f"{key}: transformers cannot read {model}: {cause} "
            "Name a model that it loads, with its tokenizer, without trust_remote_code."
        ) from None


def _main() -> None:
    job = Job.model_validate(json.load(sys.stdin.buffer))
    is_branch, review = json.loads(sys.argv[2])
    problem = _find_problem(Inputs(job, Path(sys.argv[1])), is_branch, review and Review(*review))
    # On a line of its own, whatever the user's algorithm has printed.
    print("\n" + json.dumps(problem))


if __name__ == "__main__":
    _main()
