"""A job's data as it is stored: written once, then read by row at any size."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rollq.pipeline.data.columns import Row
from rollq.pipeline.seeds import permutation
from rollq.schemas.job import Job

# Each row stays JSON: typed columns would turn 4 into "4" and give {"a": 1} its neighbour's keys.
SCHEMA = pa.schema(
    [("json", pa.large_string()), ("place", pa.string()), ("row", pa.int64())],
    metadata={"rollq.format": "1"},
)
BYTES_PER_WRITE = 2**23

_epoch_order = functools.lru_cache(maxsize=8)(permutation)


class Dataset:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Row:
        row: Row = json.loads(self._table["json"][index].as_py())
        return row

    def __iter__(self) -> Iterator[Row]:
        for batch in _batches(self._path):
            yield from map(json.loads, batch["json"].to_pylist())

    def row_number(self, index: int) -> int:
        """In the user's files, of which some rows may be held out or dropped."""
        return int(
            self._table["row"][index].as_py() if "row" in self._table.schema.names else index
        )

    def place(self, index: int) -> str:
        known = "place" in self._table.schema.names
        return str(self._table["place"][index].as_py()) if known else f"row {index}"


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


def write_dataset(rows: Iterable[tuple[bytes, str]], target: Path) -> int:
    """Takes each row's JSON and place, and returns how many there were."""
    target.parent.mkdir(parents=True, exist_ok=True)
    pending: list[tuple[bytes, str, int]] = []
    number = size = 0
    with pa.ipc.new_file(str(target), SCHEMA) as writer:
        for row in itertools.chain(rows, [None]):
            if row:
                pending.append((*row, number))
                number, size = number + 1, size + len(row[0]) + len(row[1])
            if pending and (row is None or size > BYTES_PER_WRITE):
                columns = list(zip(*pending, strict=True))
                writer.write_batch(pa.record_batch(columns, schema=SCHEMA))
                pending, size = [], 0
    return number


def copy_rows(source: Path, wanted: NDArray[np.bool_], target: Path) -> None:
    """`target` may be `source`."""
    partial, start = target.with_suffix(".partial"), 0
    with pa.ipc.new_file(str(partial), next(_batches(source)).schema) as writer:
        for batch in _batches(source):
            writer.write_batch(batch.filter(wanted[start : start + len(batch)]))
            start += len(batch)
    partial.replace(target)


def _batches(path: Path) -> Iterator[pa.RecordBatch]:
    """Read and not mapped, so that a pass over all of them holds only one."""
    with pa.OSFile(str(path)) as file:
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
