"""Stores a job's data once, and reads it by row at any size."""

import bisect
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rollq.pipeline.data.columns import Row
from rollq.schemas.errors import RollqError

# Each row stays JSON: typed columns would turn 4 into "4" and give {"a": 1} its neighbour's keys.
SCHEMA = pa.schema(
    [("json", pa.large_string()), ("place", pa.string()), ("row", pa.int64())],
    metadata={"rollq.format": "1"},
)
BYTES_PER_WRITE = 2**23


class Dataset:
    """The stored rows of one data file. It is mapped into memory, and not loaded."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._mapped = pa.memory_map(str(path)).read_buffer()
        self._table = pa.ipc.open_file(self._mapped).read_all()
        self._chunk_starts = [0, *itertools.accumulate(map(len, self._table["json"].chunks))]

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Row:
        row: Row = json.loads(self._table["json"][index].as_py())
        return row

    def __iter__(self) -> Iterator[Row]:
        for batch in _batches(self._path):
            yield from map(json.loads, batch["json"].to_pylist())

    def rows_at(self, indices: Iterable[int]) -> dict[int, Row]:
        """Returns rows by their index. Through the map, many would bring the file into memory."""
        wanted = sorted(indices)
        rows = {}
        for start, batch in zip(self._chunk_starts, _batches(self._path), strict=False):
            first, end = (bisect.bisect_left(wanted, at) for at in (start, start + len(batch)))
            for index in wanted[first:end]:
                rows[index] = json.loads(batch["json"][index - start].as_py())
        return rows

    def row_number(self, index: int) -> int:
        """Returns a row's number in the user's files, held-out and dropped rows included."""
        if "row" not in self._table.schema.names:
            return int(index)
        return int(self._table["row"][index].as_py())

    def row_numbers(self) -> NDArray[np.int64]:
        """Returns the number of every row, in rising order."""
        if "row" not in self._table.schema.names:
            return np.arange(len(self))
        return np.asarray(self._table["row"].to_numpy())

    def largest(self, count: int) -> list[int]:
        """Returns the indices of the rows with the longest JSON."""
        sizes = pc.binary_length(self._table["json"]).to_numpy()
        return list(np.argsort(sizes, kind="stable")[-count:].tolist())

    def index_of(self, number: int) -> int:
        """Returns the index of the row that has this number in the user's files."""
        index = bisect.bisect_left(range(len(self)), number, key=self.row_number)
        if index == len(self) or self.row_number(index) != number:
            raise RollqError(
                f"a rollout refers to row {number}, which the job's {self._path.name} lacks. "
                "Run the same version of rollq on every worker."
            )
        return index

    def locate(self, index: int) -> tuple[int, bytes]:
        """Returns the position in the file at which a row's JSON starts, and that JSON."""
        chunk_number = bisect.bisect_right(self._chunk_starts, index) - 1
        chunk = self._table["json"].chunk(chunk_number)
        _, offsets, texts = chunk.buffers()
        in_chunk = index - self._chunk_starts[chunk_number]
        start, end = np.frombuffer(offsets, np.int64)[in_chunk : in_chunk + 2].tolist()
        # The file is not compressed, so the chunk's buffers are parts of its map.
        return texts.address - self._mapped.address + start, texts[start:end].to_pybytes()

    def place(self, index: int) -> str:
        """Returns where the user finds a row, such as "train.csv, line 7"."""
        if "place" not in self._table.schema.names:
            return f"row {index}"
        return str(self._table["place"][index].as_py())


def write_dataset(rows: Iterable[tuple[bytes, str]], target: Path) -> int:
    """Stores rows, given as their JSON and their place, and returns how many there were."""
    target.parent.mkdir(parents=True, exist_ok=True)
    pending: list[tuple[bytes, str, int]] = []
    pending_bytes = 0
    count = 0
    with pa.ipc.new_file(str(target), SCHEMA) as writer:
        for row_json, place in rows:
            pending.append((row_json, place, count))
            pending_bytes += len(row_json) + len(place)
            count += 1
            if pending_bytes > BYTES_PER_WRITE:
                writer.write_batch(_as_batch(pending))
                pending = []
                pending_bytes = 0
        if pending:
            writer.write_batch(_as_batch(pending))
    return count


def copy_rows(source: Path, wanted: NDArray[np.bool_], target: Path) -> None:
    """Copies the rows for which `wanted` is true. `target` may be `source` itself."""
    partial = target.with_suffix(".partial")
    schema = next(_batches(source)).schema
    start = 0
    with pa.ipc.new_file(str(partial), schema) as writer:
        for batch in _batches(source):
            writer.write_batch(batch.filter(wanted[start : start + len(batch)]))
            start += len(batch)
    partial.replace(target)


def _as_batch(rows: list[tuple[bytes, str, int]]) -> pa.RecordBatch:
    columns = list(zip(*rows, strict=True))
    return pa.record_batch(columns, schema=SCHEMA)


def _batches(path: Path) -> Iterator[pa.RecordBatch]:
    """Yields a file's batches. They are read and not mapped, so only one is in memory at a time."""
    with pa.OSFile(str(path)) as file:
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
