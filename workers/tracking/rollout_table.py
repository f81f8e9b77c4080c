"""Reads what MLflow shows of a step's rollouts, and writes them as its table."""

import json
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from rollq.pipeline.data.columns import text_of
from rollq.pipeline.metrics.statistics import details_of
from rollq.schemas.job import Job
from rollq.schemas.metrics import HISTOGRAMS, ROLLOUT_TABLE_COLUMNS
from rollq.schemas.rollouts import details_column, score_column
from rollq.workers.plan.records import Record
from rollq.workers.store.job_store import JobStore

# The table repeats a prompt for each of its rollouts, so one that is longer loses its middle.
MAX_PROMPT_LENGTH = 100_000
ROLLOUTS_AT_ONCE = 8


def read_shown(job_store: JobStore, record: Record, job: Job) -> pa.Table:
    """Reads the columns of the table and the histograms, and nothing that is per token."""
    wanted = {*_table_columns(job), *map(details_column, job.reward_names), *HISTOGRAMS}
    with job_store.open_rollouts(record, in_part=True) as file:
        # The earliest files have no details.
        lacking = set(map(details_column, job.reward_names)) - set(file.columns)
        return file.read(sorted(wanted - lacking))


def write_table(rollouts: pa.Table, job: Job, file: Path) -> None:
    """Writes the rollouts as a table in JSON, with each reward's score and details."""
    columns = _table_columns(job)
    details = {
        f"{reward}: {key}": values
        for reward in job.reward_names
        for key, values in details_of(rollouts, reward).items()
    }
    batches = rollouts.select(columns).to_batches(ROLLOUTS_AT_ONCE)
    rows = (row for batch in batches for row in batch.to_pylist())
    with file.open("w", encoding="utf-8") as stream:
        stream.write(f'{{"columns": {json.dumps([*columns, *details])}, "data": [')
        for index, row in enumerate(rows):
            row["prompt"] = _shortened(row["prompt"])
            cells = [*row.values(), *_as_texts([values[index] for values in details.values()])]
            stream.write(("," if index else "") + "\n" + json.dumps(cells))
        stream.write("\n]}\n")


def _table_columns(job: Job) -> list[str]:
    return [*ROLLOUT_TABLE_COLUMNS, *map(score_column, job.reward_names)]


def _as_texts(values: Sequence[object]) -> list[str]:
    """Turns details into text, as MLflow would take an object for a picture to load."""
    return ["" if value is None else text_of(value) for value in values]


def _shortened(prompt: str) -> str:
    excess = len(prompt) - MAX_PROMPT_LENGTH
    if excess <= 0:
        return prompt
    half = MAX_PROMPT_LENGTH // 2
    notice = f"\n[{excess:,} characters are left out here. `rollq rollouts` shows them.]\n"
    return prompt[:half] + notice + prompt[-half:]
