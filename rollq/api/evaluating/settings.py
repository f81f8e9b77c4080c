"""Turns the settings of a job that would train into those of one that only evaluates."""

import contextlib
from typing import Any

from rollq.pipeline.data.columns import Row, value_or_none
from rollq.pipeline.data.readers.sources import read_rows
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from rollq.schemas.job_file import is_overridden
from rollq.schemas.sections.sources import named_sources

NAME_ENDING = "-eval"
NO_STEPS = {"steps": 0, "epochs": None, "warmup_steps": 0, "warmup_fraction": None}


def without_steps(job: Job, overrides: list[str]) -> Job:
    """Returns a job that is evaluated as this one is, and reads and does nothing for training."""
    fields = job.as_fields()
    if not (job.name.endswith(NAME_ENDING) or is_overridden("name", overrides)):
        fields["name"] = job.name[:150] + NAME_ENDING
    fields["train"] |= NO_STEPS
    fields["stop"] = []
    fields["mlflow"] |= {"log_model": False, "register_as": None}
    if job.data.eval:
        # The checks of a job look at its training rows.
        fields["data"]["train"] = fields["data"]["eval"]
    keep_pass_reward(job, fields)
    return Job.model_validate(fields)


def keep_pass_reward(job: Job, fields: dict[str, Any]) -> None:
    """Names a job's only reward for passes, as a job of no steps has the default of a mix."""
    if len(job.pass_rewards) == 1:
        fields["eval"]["pass_reward"] = job.pass_rewards[0]


def with_columns_of_its_data(job: Job, overrides: list[str]) -> Job:
    """Leaves each column that was chosen for other data, and that this lacks, to be found anew."""
    row = _first_row(job)
    if row is None:
        return job
    fields = job.as_fields()
    sections: dict[str, dict[str, Any]] = {
        "data.prompt_column": fields["data"],
        "algorithm.response_column": fields["algorithm"],
    }
    for index, reward in enumerate(fields["rewards"]):
        sections[f"rewards.{index}.answer_column"] = reward
    for part in job.data.prompt_parts:
        sections[f"data.prompt_parts.{part}"] = fields["data"]["prompt_parts"]
    for key, section in sections.items():
        name = key.rpartition(".")[2]
        is_absent = section.get(name) and value_or_none(row, section[name]) is None
        if is_absent and not is_overridden(key, overrides):
            del section[name]
    return Job.model_validate(fields)


def _first_row(job: Job) -> Row | None:
    """Returns the first held-out row, or None if the checks at submit are to deal with them."""
    source = job.data.eval
    # Each named source has its columns found for it anyway.
    if source is None or named_sources(source):
        return None
    with contextlib.suppress(InputError):
        _place, row = next(read_rows(source, job.data, {}))
        return row
    return None
