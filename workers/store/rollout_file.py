"""Writes a step's rollouts as a Parquet file, and reads as much of one as is asked for.

A row group has whole groups of rollouts. Only the first rollout of a group has its `prompt`, and
in `data` the place and checksum of its row among the job's inputs. Format 1 had both as text in
every rollout, in one row group without checksums.

The first rollout also has the columns of ROW_TEXTS, so that a reader of those need not fetch a row,
which may be large. They are not exported, and a file of an earlier release lacks them.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from rollq.pipeline.data.job_rows import JobRows, StoredRow
from rollq.pipeline.data.row_texts import ROW_TEXTS
from rollq.pipeline.system.parallel import in_parallel
from rollq.pipeline.system.progress import note_progress
from rollq.schemas.errors import RollqError
from rollq.schemas.rollouts import FORMAT, FORMAT_KEY, FROM_ROW, WITH_ROWS, response_lengths
from rollq.schemas.token_columns import lengths_of
from rollq.workers.faults import Corrupt

# A row group ends with the group that takes it to so many tokens, or bytes of data rows.
PART_TOKENS = 2**19
PART_ROW_BYTES = 2**24
# How many rollouts of a file of format 1 are read at once.
OLD_PART_ROLLOUTS = 64
READ_BUFFER_BYTES = 2**20
# The rollouts of a group share one copy of a text that is longer than this.
SHARED_TEXT_LENGTH = 2**12

ROW_PLACE = pa.struct(
    {"file": pa.string(), "start": pa.int64(), "end": pa.int64(), "checksum": pa.string()}
)
# Columns beyond a rollout's own, for readers who need only the lengths of these.
LENGTHS = {"prompt_length": "prompt_ids", "response_length": "response_ids"}

# Returns the bytes of one of the job's inputs, from a start to an end.
ReadInput = Callable[[str, int, int], bytes]


def write_rollout_file(file: Path, rollouts: pa.Table, rows: JobRows) -> None:
    """Writes rollouts that are in order, a row group at a time."""
    parts = _parts_to_store(rollouts, rows)
    # Dictionaries and statistics cost much time, and gain nothing on log-probs.
    options = {"use_dictionary": False, "write_statistics": False}
    write_parts(file, parts, compression="zstd", write_page_checksum=True, **options)


def write_parts(file: Path, parts: Iterator[pa.Table], **options: Any) -> None:
    """Writes tables of one schema as the row groups of a Parquet file."""
    part = next(parts)
    with pq.ParquetWriter(file, part.schema, **options) as writer:
        writer.write_table(part)
        for part in parts:
            writer.write_table(part)
            note_progress()


class RolloutFile:
    """A stored file of rollouts, which gives them with their `data` and `prompt` as text."""

    def __init__(self, source: Path | BinaryIO, read_input: ReadInput) -> None:
        self._file = pq.ParquetFile(
            source,
            page_checksum_verification=True,
            pre_buffer=False,
            buffer_size=READ_BUFFER_BYTES if isinstance(source, Path) else 0,
        )
        self._read_input = read_input
        schema = self._file.schema_arrow
        stored_format = (schema.metadata or {}).get(FORMAT_KEY, b"none")
        if stored_format not in (FORMAT, WITH_ROWS):
            raise RollqError(
                f"the rollouts have format {stored_format.decode()}. Upgrade rollq to read them."
            )
        self.has_checksums = stored_format == FORMAT
        # The columns of an export.
        self.columns = [name for name in schema.names if name not in {*LENGTHS, *ROW_TEXTS}]
        self.has_row_texts = set(ROW_TEXTS) <= set(schema.names)

    def close(self) -> None:
        self._file.close()

    def read(
        self, columns: Sequence[str] | None = None, groups: Collection[int] | None = None
    ) -> pa.Table:
        """Reads some columns of some groups, by default all. Those of LENGTHS may be named too."""
        return pa.concat_tables(self.parts(columns, groups))

    def read_batch(self) -> pa.Table:
        """Reads the rollouts as a stage takes them, without their rows."""
        batch = self.read([name for name in self.columns if name not in FROM_ROW])
        return batch.replace_schema_metadata({FORMAT_KEY: FORMAT})

    def parts(
        self, columns: Sequence[str] | None = None, groups: Collection[int] | None = None
    ) -> Iterator[pa.Table]:
        """Yields what `read` returns, in parts of a few megabytes."""
        names = list(columns or self.columns)
        read_parts = self._new_parts if self.has_checksums else self._old_parts
        for part in read_parts(sorted({*names, "group"}), groups):
            yield part.select(names).replace_schema_metadata({FORMAT_KEY: WITH_ROWS})
            note_progress()

    def _new_parts(self, names: list[str], groups: Collection[int] | None) -> Iterator[pa.Table]:
        for index in range(self._file.num_row_groups):
            if groups is not None and not _only(self._row_group(index, ["group"]), groups):
                continue
            part = _only(self._row_group(index, names), groups)
            if "data" in names:
                places = part["data"].drop_null().to_pylist()
                part = _with_texts(part, "data", in_parallel(self._read_row, places))
            for name in {"prompt", *ROW_TEXTS}.intersection(names):
                part = _with_texts(part, name, part[name].drop_null().to_pylist())
            yield part

    def _old_parts(self, names: list[str], groups: Collection[int] | None) -> Iterator[pa.Table]:
        stored = sorted({LENGTHS.get(name, name) for name in names})
        for batch in self._file.iter_batches(OLD_PART_ROLLOUTS, columns=stored, use_threads=False):
            part = _only(pa.table(batch), groups)
            yield _with_lengths(part, LENGTHS.keys() & names)

    def _row_group(self, index: int, names: list[str]) -> pa.Table:
        return self._file.read_row_group(index, names, use_threads=False)

    def _read_row(self, place: dict[str, Any]) -> str:
        encoded = self._read_input(place["file"], place["start"], place["end"])
        if xxhash.xxh3_64_hexdigest(encoded) != place["checksum"]:
            raise Corrupt(
                f"the job's inputs/{place['file']} in the store is corrupt: a row's checksum "
                "differs. Restore it from a backup."
            )
        return encoded.decode()


def _parts_to_store(rollouts: pa.Table, rows: JobRows) -> Iterator[pa.Table]:
    """Cuts the rollouts into row groups, with the columns that only the file has."""
    rollouts = _with_lengths(rollouts, LENGTHS)
    places: list[dict[str, Any] | None] = []
    texts: list[dict[str, str] | None] = []
    start = tokens = row_bytes = 0
    for group, row in rows.by_group(rollouts):
        others = [None] * (len(group) - 1)
        places += [_place_of(row), *others]
        texts += [rows.texts(row), *others]
        tokens += sum(int(lengths_of(group[name]).sum()) for name in LENGTHS.values())
        row_bytes += len(row.encoded)
        end = start + len(places)
        if tokens >= PART_TOKENS or row_bytes >= PART_ROW_BYTES or end == len(rollouts):
            part = rollouts.slice(start, len(places))
            after_row = part.schema.get_field_index("row") + 1
            part = part.add_column(after_row, "data", pa.array(places, ROW_PLACE))
            for place, name in enumerate(("prompt", *ROW_TEXTS), start=after_row + 1):
                column = pa.array([one and one[name] for one in texts], pa.string())
                part = part.add_column(place, name, column)
            yield part
            places = []
            texts = []
            start = end
            tokens = row_bytes = 0


def _place_of(row: StoredRow) -> dict[str, Any]:
    checksum = xxhash.xxh3_64_hexdigest(row.encoded)
    return {"file": row.file, "start": row.start, "end": row.end, "checksum": checksum}


def _with_lengths(rollouts: pa.Table, names: Iterable[str]) -> pa.Table:
    for name in names:
        is_of_prompt = name == "prompt_length"
        lengths = lengths_of(rollouts["prompt_ids"]) if is_of_prompt else response_lengths(rollouts)
        rollouts = rollouts.append_column(name, pa.array(lengths))
    return rollouts


def _only(rollouts: pa.Table, groups: Collection[int] | None) -> pa.Table:
    if groups is None:
        return rollouts
    return rollouts.filter(np.isin(rollouts["group"].to_numpy(), list(groups)))


def _with_texts(part: pa.Table, name: str, texts: Sequence[str]) -> pa.Table:
    """Replaces a column that only each group's first rollout has, with each group's text."""
    starts = np.flatnonzero(part[name].is_valid().to_numpy())
    counts = np.diff(starts, append=len(part)).tolist()
    chunks = []
    for text, count in zip(texts, counts, strict=True):
        if len(text) > SHARED_TEXT_LENGTH:
            chunks += [pa.array([text])] * count
        else:
            chunks.append(pa.array([text] * count))
    field = pa.field(name, pa.string(), nullable=False)
    return part.set_column(part.schema.get_field_index(name), field, pa.chunked_array(chunks))
