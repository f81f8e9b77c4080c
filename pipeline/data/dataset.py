"""A job's data as it is stored: checked once, then read by row at any size."""

import functools
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from rollq.pipeline.data.conversation import check_prompt
from rollq.pipeline.data.jsonl import read_rows
from rollq.pipeline.seeds import permutation
from rollq.schemas.errors import InputError, suggest
from rollq.schemas.job import Job

# Each row stays JSON: typed columns would turn 4 into "4" and give {"a": 1} its neighbour's keys.
SCHEMA = pa.schema([("json", pa.large_string())], metadata={"rollq.format": "1"})
ROWS_PER_WRITE = 10_000

_epoch_order = functools.lru_cache(maxsize=8)(permutation)


class Dataset:
    def __init__(self, path: Path) -> None:
        self._rows = pa.ipc.open_file(pa.memory_map(str(path))).read_all()["json"]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> dict[str, Any]:
        values: dict[str, Any] = json.loads(self._rows[row].as_py())
        return values


def row_of_group(job: Job, rows: int, step: int, group: int) -> int:
    """Epochs follow one another without a gap, so every row is used equally often.

    Each further round of dynamic sampling has a shuffled order of its own, so that no step's
    prompts depend on how many rounds an earlier step took.
    """
    round_, group = divmod(group, job.train.prompts_per_step)
    epoch, place = divmod((step - 1) * job.train.prompts_per_step + group + job.data.offset, rows)
    if round_:
        return int(_epoch_order(rows, "round", job.seed, round_, epoch)[place])
    return int(_epoch_order(rows, "epoch", job.seed, epoch)[place]) if job.data.shuffle else place


def write_dataset(job: Job, key: str, source: Path, target: Path) -> set[str]:
    """Checks and stores the file that the job names under `key`. Returns its columns."""
    required = {"data.prompt_column": job.data.prompt_column}
    for index, reward in enumerate(job.rewards):
        if reward.type == "math":
            required[f"rewards.{index}.answer_column"] = reward.answer_column
    columns: set[str] = set()

    def checked_rows() -> Iterator[str]:
        for line, row in read_rows(source):
            _check_row(row, required, f"{source}, line {line}")
            columns.update(row)
            yield json.dumps(row, ensure_ascii=False)

    target.parent.mkdir(parents=True, exist_ok=True)
    rows = checked_rows()
    with pa.ipc.new_file(str(target), SCHEMA) as writer:
        try:
            while some := list(itertools.islice(rows, ROWS_PER_WRITE)):
                writer.write_batch(pa.record_batch([some], schema=SCHEMA))
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
            raise InputError(
                f"{key}: cannot read {source}: {error.strerror}. "
                "Name a JSON Lines file; a path in a job file is relative to that file."
            ) from None
    if not columns:
        raise InputError(f"{key}: {source} has no rows. Add one JSON object a line.")
    return columns


def _check_row(row: dict[str, Any], required: Mapping[str, str], place: str) -> None:
    for key, column in required.items():
        if column not in row:
            fix = suggest(column, row) if row else "The row is empty: remove it."
            raise InputError(f"{key}: {place} has no column '{column}'. {fix}")
    column = required["data.prompt_column"]
    if problem := check_prompt(row[column]):
        raise InputError(f"data.prompt_column: {place}: '{column}' {problem}.")
