"""Checks that transformers can use a job's models and tokenizers, without loading the weights."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from subprocess import PIPE

from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards.interface import Rollout
from rollq.pipeline.system.processes import PYTHON, kill_tree, spawn
from rollq.schemas.errors import InputError, RollqError, describe
from rollq.schemas.job import Job
from rollq.schemas.sections.algorithms import OwnConfig


def check_model(inputs: Inputs) -> None:
    # Torch is half a gigabyte that `rollq run` would hold for the whole job, and never use.
    here = "torch" in sys.modules and not isinstance(inputs.job.algorithm, OwnConfig)
    problem = _find_problem(inputs) if here else _find_problem_in_child(inputs)
    if problem:
        raise InputError(problem)


def _find_problem_in_child(inputs: Inputs) -> str | None:
    child = spawn(
        [*PYTHON, "-m", __name__, str(inputs.folder)], stdin=PIPE, stdout=PIPE, stderr=PIPE
    )
    try:
        output, errors = child.communicate(inputs.job.model_dump_json().encode())
    finally:
        kill_tree(child)
    if child.returncode:
        raise RollqError(f"checking the model failed: {errors.decode(errors='replace')[-2000:]}")
    problem: str | None = json.loads(output.splitlines()[-1])
    return problem


def _find_problem(inputs: Inputs) -> str | None:
    job, row = inputs.job, Dataset(inputs.train_file)[0]
    try:
        with _reading("model", job.model.path):
            _check_policy(inputs)
        for index, reward in enumerate(job.rewards):
            if reward.type == "model":
                from rollq.pipeline.rewards.model_text import ModelText

                with _reading(f"rewards.{index}.model", reward.model):
                    rollout = Rollout(finished_steps=0, data=row, response="Yes.", response_ids=[])
                    ModelText(inputs, index).encode(rollout)
        if isinstance(job.algorithm, OwnConfig):
            from rollq.pipeline.algorithms.registry import load_algorithm

            load_algorithm(inputs)
    except InputError as error:
        return str(error)
    return None


def _check_policy(inputs: Inputs) -> None:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    from rollq.pipeline.preflight.prompt_check import check_prompts

    job = inputs.job
    config = AutoConfig.from_pretrained(inputs.model_folder, trust_remote_code=False)
    saved_as = (config.architectures or [config.model_type])[0]
    other_task = saved_as.endswith(("Classification", "MaskedLM", "QuestionAnswering"))
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or other_task:
        raise InputError(
            f"model: {job.model.path} is a {saved_as}, not a causal language model. "
            "Name one that AutoModelForCausalLM loads."
        )
    check_prompts(inputs)
    if job.lora:
        from rollq.pipeline.models.lora import check_adapter

        check_adapter(inputs)


@contextlib.contextmanager
def _reading(key: str, model: str) -> Iterator[None]:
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


if __name__ == "__main__":
    given = Inputs(Job.model_validate(json.load(sys.stdin.buffer)), Path(sys.argv[1]))
    # On a line of its own, whatever the user's algorithm has printed.
    print("\n" + json.dumps(_find_problem(given)))
