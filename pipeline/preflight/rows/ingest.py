"""Reads a job's data once, checks it and stores it."""

import datetime
import itertools
import json
from collections.abc import Iterator, Sequence

import numpy as np

from rollq.pipeline.data.columns import plain_name
from rollq.pipeline.data.dataset import copy_rows, write_dataset
from rollq.pipeline.data.readers.arrow_rows import Rows
from rollq.pipeline.data.readers.sources import files_of, read_rows
from rollq.pipeline.inputs import Findings, Inputs
from rollq.pipeline.preflight.rows.row_check import RowCheck
from rollq.pipeline.preflight.rows.source_columns import SourceColumns
from rollq.pipeline.rewards.interface import Needs
from rollq.pipeline.seeds import permutation
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from rollq.schemas.job_file import apply_override
from rollq.schemas.sections.sources import Source, name_of, named_sources
from rollq.schemas.template import fields_of


def ingest(inputs: Inputs, needs: Sequence[Needs]) -> Job:
    """Stores a job's checked rows, and returns the job with its columns and its date fixed.

    `needs` has an entry for each reward.
    """
    data = inputs.job.data
    check = RowCheck(inputs.job, needs)
    findings = Findings()
    sources = [
        ("data.train", data.train, inputs.train_file, findings.train_starts),
        ("data.eval", data.eval, inputs.eval_file, findings.eval_starts),
    ]
    for key, source, target, starts in sources:
        if not source:
            continue
        rows = _checked_rows(inputs.job, key, source, check, findings.notes, starts)
        count = write_dataset(rows, target)
        check.finish_source(key)
        if data.eval_split:
            _hold_out(inputs, [*(starts or [0]), count], data.eval_split)
            findings.eval_starts = starts
    check.finish()
    job = _with_columns(inputs.job, check.resolved)
    today = datetime.datetime.now(datetime.UTC).date().isoformat()
    parts = check.layout.data.prompt_parts
    job = job.replace(data={"template_date": data.template_date or today, "prompt_parts": parts})

    findings.notes.update(check.layout.notes)
    for name, count in check.null_answers.items():
        findings.notes[f"null_gold_{name}"] = (
            f"The gold is null in {count:,} of the rows, which reward '{name}' does not score."
        )
    findings.notes.update(_find_leaks(job))
    findings.example_rows = {place: row.decode() for place, row in check.examples.values()}
    inputs.write_findings(findings)
    inputs.columns_file.write_text(json.dumps(sorted(check.columns)), encoding="utf-8")
    return job


def _checked_rows(
    job: Job, key: str, source: Source, check: RowCheck, notes: dict[str, str], starts: list[int]
) -> Iterator[tuple[bytes, str]]:
    """Yields each row's JSON and place, and adds each named source's first row to `starts`."""
    entries = named_sources(source)
    if not entries:
        for place, row in _with_key_in_errors(key, read_rows(source, job.data, notes)):
            yield check.check_and_encode(place, row), place
    count = 0
    for index, entry in enumerate(entries):
        starts.append(count)
        own = SourceColumns(job, entry, f"{key}.{index}", check.resolved)
        for place, row in _with_key_in_errors(f"{key}.{index}", read_rows(entry, job.data, notes)):
            # The files of two sources often have one name.
            named_place = f"{place} ({name_of(entry)})"
            with own.naming_own_columns():
                encoded = check.check_and_encode(named_place, row, own)
            yield encoded, named_place
            count += 1


def _with_columns(job: Job, columns: dict[str, str]) -> Job:
    """Returns the job with each of these keys set to its column."""
    fields = job.as_fields()
    for key, column in columns.items():
        apply_override(fields, f"{key}={json.dumps(column, ensure_ascii=False)}")
    return Job.model_validate(fields)


def _find_leaks(job: Job) -> dict[str, str]:
    """Returns a note for each way in which the policy would see what it is to be measured by."""
    notes = {}
    shown_columns = set(map(plain_name, fields_of(job.data.prompt_template)))
    for reward in job.rewards:
        column = getattr(reward, "answer_column", None)
        if column and plain_name(column) in shown_columns:
            notes["gold_in_prompt"] = (
                f"data.prompt_template: it shows the policy the gold. Remove {{{column}}}, or for "
                "text in braces double them."
            )
    train_files = files_of(job.data.train)
    # One file named for both is plainly meant.
    if len(train_files) > 1:
        in_both = set(train_files) & set(files_of(job.data.eval))
        if in_both:
            notes["eval_in_train"] = (
                f"data.train includes {min(in_both).name}, which is in data.eval too. Leave it out."
            )
    return notes


def _with_key_in_errors(key: str, rows: Rows) -> Rows:
    """Yields the rows, and puts the job's key before any error in reading them."""
    try:
        yield from rows
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _hold_out(inputs: Inputs, bounds: list[int], split: float) -> None:
    """Moves rows from the training file to the evaluation file: a number of them, or a share.

    Each source, which lies between two of the `bounds`, gives its part.
    """
    rows = bounds[-1]
    count = int(split) if split >= 1 else max(1, round(split * rows))
    if count >= rows:
        raise InputError(
            f"data.eval_split: it would hold out {count} of {rows} rows, and leave none to train "
            "on. Set it lower."
        )
    held_out = np.zeros(rows, dtype=bool)
    for start, end in itertools.pairwise(bounds):
        part = round(count * end / rows) - round(count * start / rows)
        # Not by the job's seed, so that the jobs of a sweep are evaluated on the same rows.
        held_out[start + permutation(end - start, "eval_split")[:part]] = True
    copy_rows(inputs.train_file, held_out, inputs.eval_file)
    copy_rows(inputs.train_file, ~held_out, inputs.train_file)
