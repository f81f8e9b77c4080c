"""Reads a job's data once, checks it and stores it."""

import json
from collections.abc import Sequence

import numpy as np

from rollq.pipeline.data.columns import plain_name
from rollq.pipeline.data.conversation import prompt_of
from rollq.pipeline.data.dataset import copy_rows, write_dataset
from rollq.pipeline.data.readers.sources import Rows, files_of, read_rows
from rollq.pipeline.inputs import Findings, Inputs
from rollq.pipeline.preflight.row_check import RowCheck
from rollq.pipeline.rewards.interface import Needs
from rollq.pipeline.seeds import permutation
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from rollq.schemas.job_file import apply_override
from rollq.schemas.template import fields_of


def ingest(inputs: Inputs, needs: Sequence[Needs]) -> Job:
    """Returns the job with every column named."""
    data, check, findings = inputs.job.data, RowCheck(inputs.job, needs), Findings()
    files = {"train": (data.train, inputs.train_file), "eval": (data.eval, inputs.eval_file)}
    for key, (source, target) in files.items():
        if source:
            rows = _naming(f"data.{key}", read_rows(source, data, findings.notes))
            count = write_dataset(((check(place, row), place) for place, row in rows), target)
            check.finish_source(f"data.{key}")
            if data.eval_split:
                _hold_out(inputs, count, data.eval_split)
    check.finish()
    for name, count in check.null_golds.items():
        findings.notes[f"null_gold_{name}"] = (
            f"The gold is null in {count:,} of the rows, which reward '{name}' does not score."
        )
    fields = inputs.job.model_dump()
    for key, column in check.resolved.items():
        apply_override(fields, f"{key}={json.dumps(column, ensure_ascii=False)}")
    job = Job.model_validate(fields)
    findings.notes |= _leaks(job)
    findings.examples = {place: prompt_of(job.data, row) for place, row in check.examples.values()}
    inputs.write_findings(findings)
    inputs.columns_file.write_text(json.dumps(sorted(check.columns)), encoding="utf-8")
    return job


def _leaks(job: Job) -> dict[str, str]:
    """Ways in which the policy would see what it is to be measured by."""
    notes, shown = {}, set(map(plain_name, fields_of(job.data.prompt_template)))
    for reward in job.rewards:
        if (column := getattr(reward, "answer_column", None)) and plain_name(column) in shown:
            notes["gold_in_prompt"] = (
                f"data.prompt_template: it shows the policy the gold. Remove {{{column}}}, or for "
                "text in braces double them."
            )
    trained = files_of(job.data.train)
    # One file named for both is plainly meant.
    if len(trained) > 1 and (both := set(trained) & set(files_of(job.data.eval))):
        notes["eval_in_train"] = (
            f"data.train includes {min(both).name}, which is in data.eval too. Leave it out."
        )
    return notes


def _naming(key: str, rows: Rows) -> Rows:
    try:
        yield from rows
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _hold_out(inputs: Inputs, rows: int, split: float) -> None:
    count = int(split) if split >= 1 else max(1, round(split * rows))
    if count >= rows:
        raise InputError(
            f"data.eval_split: it would hold out {count} of {rows} rows, and leave none to train "
            "on. Set it lower."
        )
    held = np.zeros(rows, dtype=bool)
    # Not by the job's seed, so that the jobs of a sweep are evaluated on the same rows.
    held[permutation(rows, "eval_split")[:count]] = True
    copy_rows(inputs.train_file, held, inputs.eval_file)
    copy_rows(inputs.train_file, ~held, inputs.train_file)
