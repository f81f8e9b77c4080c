"""Finds what `rollq eval` is to evaluate, and makes a job of no steps for it."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rollq.api.evaluating.kept_step import fields_for_step
from rollq.api.evaluating.settings import with_columns_of_its_data, without_steps
from rollq.api.job_source import JobSource, Overrides, as_overrides
from rollq.api.lookup import Lookup
from rollq.examples import PREFIX, job_file
from rollq.schemas.errors import InputError
from rollq.schemas.given import giving
from rollq.schemas.job import Job
from rollq.schemas.job_file import is_overridden, job_from, read_fields
from rollq.schemas.job_objects import as_written
from rollq.schemas.sections.evaluation import SAMPLING_KEYS
from rollq.schemas.sections.model import JOB_FILE_ENDINGS, JOB_PREFIX, JobStep
from rollq.workers.lifecycle.submit import is_made_like_an_id

# Stands in for the training data that an evaluation need not name.
NO_DATA = "<none>:train"
HELD_OUT_KEYS = ("eval", "eval_split")
# Overrides that would have no effect, each with what to write.
MISLEADING = {
    "train.steps": "An evaluation takes no step. Remove it.",
    "train.epochs": "An evaluation takes no step. Remove it.",
    "generate.rollouts_per_prompt": "That is for training. Write eval.rollouts_per_prompt.",
    "data.train": "That is for training. Write data.eval.",
}
ON_TRAINING_DATA = "There is no held-out data, so data.train is evaluated. data.eval names other."


class Evaluation(NamedTuple):
    """A job that only evaluates, with its overrides and anything that the user should know."""

    job: Job
    overrides: list[str]
    warning: str | None


@contextlib.contextmanager
def reading_evaluation(
    lookup: Lookup, subject: JobSource, given_overrides: Overrides | None
) -> Iterator[Evaluation]:
    """Yields the job that evaluates a subject. Its inputs can be gathered until the block ends."""
    with giving() as given, contextlib.ExitStack() as files:
        overrides = as_overrides(given_overrides)
        for key, fix in MISLEADING.items():
            if any(override.startswith(f"{key}=") for override in overrides):
                raise InputError(f"{key}: {fix}")
        folder = Path()
        is_stored = False
        if isinstance(subject, Mapping):
            fields = as_written(subject)
        elif not isinstance(subject, str | os.PathLike):
            raise InputError(
                f"a {type(subject).__name__} cannot be evaluated. Give a job's id, a job file, a "
                "dict, or a model's name or folder."
            )
        elif _is_a_job_file(os.fspath(subject)):
            file = job_file(subject)
            fields = read_fields(file)
            folder = file.parent
        elif step := _step_named(lookup, os.fspath(subject), overrides):
            fields = fields_for_step(lookup, step, overrides, given, files)
            is_stored = True
        else:
            fields = {"name": Path(subject).name or "model", "model": os.fspath(subject)}
        lacks_held_out = _name_data_to_evaluate(fields, overrides)
        _let_sampling_overrides_count(fields, overrides)
        job = job_from(fields, folder, overrides)
        if job.model.start_file:
            raise InputError(
                f"model: {job.model.path} has to be trained first. Do so, and pass model=job:ID."
            )
        if is_stored and is_overridden("data.eval", overrides):
            job = with_columns_of_its_data(job, overrides)
        warning = ON_TRAINING_DATA if lacks_held_out else None
        yield Evaluation(without_steps(job, overrides), overrides, warning)


def _is_a_job_file(text: str) -> bool:
    return text.startswith(PREFIX) or text.endswith(JOB_FILE_ENDINGS) or Path(text).is_file()


def _step_named(lookup: Lookup, text: str, overrides: list[str]) -> JobStep | None:
    """Returns the step of a job that a text names, or None if it names a model."""
    if (Path(text) / "config.json").is_file():
        return None
    step = JobStep.parse(text.removeprefix(JOB_PREFIX))
    if step is None:
        if "@" in text and "/" not in text:
            raise InputError(f"write ID, ID@STEP or ID@best, not '{text}'.")
        return None
    try:
        return step._replace(job_id=lookup.resolve(step.job_id))
    except InputError:
        # A few models on the hub have no owner in their name. Any model needs data.
        could_be_a_model = text == step.job_id and not is_made_like_an_id(text)
        if could_be_a_model and is_overridden("data.eval", overrides):
            return None
        raise


def _name_data_to_evaluate(fields: dict[str, Any], overrides: list[str]) -> bool:
    """Gives a job's fields one source of held-out rows, and returns whether that is data.train."""
    data = fields.setdefault("data", {})
    if not isinstance(data, dict):
        return False  # The job's own check says what is wrong with it.
    typed = [key for key in HELD_OUT_KEYS if is_overridden(f"data.{key}", overrides)]
    if typed:
        for key in HELD_OUT_KEYS:
            data.pop(key, None)
    is_typed_in_part = any(override.startswith("data.eval.") for override in overrides)
    if typed or is_typed_in_part or any(map(data.get, HELD_OUT_KEYS)):
        data.setdefault("train", NO_DATA)
        return False
    if "train" not in data:
        raise InputError("data.eval: missing. Name the prompts to evaluate on, as data.eval=FILE.")
    data["eval"] = _without_weights(data["train"])
    return True


def _let_sampling_overrides_count(fields: dict[str, Any], overrides: list[str]) -> None:
    """Drops each setting of `eval` that would hide an override of the same in `generate`."""
    section = fields.get("eval")
    for key in SAMPLING_KEYS:
        if isinstance(section, dict) and is_overridden(f"generate.{key}", overrides):
            section.pop(key, None)


def _without_weights(source: Any) -> Any:
    if isinstance(source, list):
        return list(map(_without_weights, source))
    if isinstance(source, dict):
        return {key: value for key, value in source.items() if key != "weight"}
    return source
