"""Reads rows that Arrow holds: Parquet, Arrow files, saved data sets and those on the hub."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollq.pipeline.data.columns import Row
from rollq.pipeline.data.readers.text_file import open_bytes
from rollq.schemas.errors import InputError, describe
from rollq.schemas.sections.sources import HubData

ROWS_PER_READ = 256
# What `save_to_disk` writes into the folder of a data set, and into that of several splits.
SAVED_FILES = "state.json"
SAVED_SPLITS = "dataset_dict.json"
ARROW_FILE_SIGNATURE = b"ARRO"

# Each row comes with its place, such as "train.csv, line 7".
Rows = Iterator[tuple[str, Row]]


def parquet_rows(path: Path, name: str) -> Rows:
    with (
        open_bytes(path) as file,
        pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table,
    ):
        yield from rows_of(table.iter_batches(ROWS_PER_READ, use_threads=False), name)


def arrow_file_rows(path: Path, name: str) -> Rows:
    """Yields the rows of an Arrow stream, which `datasets` writes, or of a Feather file."""
    with open_bytes(path) as file:
        is_stream = file.read(4) != ARROW_FILE_SIGNATURE
        file.seek(0)
        if is_stream:
            yield from rows_of(pa.ipc.open_stream(file), name)
        else:
            reader = pa.ipc.open_file(file)
            yield from rows_of(map(reader.get_batch, range(reader.num_record_batches)), name)


def saved_files(folder: Path) -> list[Path]:
    """Lists the files of a data set that `save_to_disk` wrote, and refuses any other folder."""
    try:
        if (folder / SAVED_SPLITS).is_file():
            splits = json.loads((folder / SAVED_SPLITS).read_bytes())["splits"]
            if len(splits) == 1:
                return saved_files(folder / splits[0])
            raise InputError(
                f"{folder} has the splits {', '.join(splits)}. Name one, such as "
                f"{folder / splits[0]}."
            )
        state = json.loads((folder / SAVED_FILES).read_bytes())
        files = [folder / entry["filename"] for entry in state["_data_files"]]
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(
            f"{folder} is a folder, and none that save_to_disk wrote. Name its files, such as "
            f"{folder}/*.parquet."
        ) from None
    if not files:
        raise InputError(f"{folder} has no rows. Add some, or leave it out.")
    return files


def hub_rows(source: HubData) -> Rows:
    try:
        import datasets
    except ImportError:
        raise InputError(
            "a hub data set needs rollq's extra `hub`: pip install '.[hub]' in rollq's folder."
        ) from None
    datasets.disable_progress_bars()
    try:
        loaded = datasets.load_dataset(
            source.dataset, source.subset, split=source.split, revision=source.revision
        )
    except Exception as error:
        raise InputError(
            f"cannot load the data set {source.dataset}: {describe(error)[:500]} Check its id, "
            "subset and split, and the network; for a private one, set HF_TOKEN."
        ) from None
    if not len(loaded):
        raise InputError(f"{source.dataset} has no rows in '{source.split}'. Name another split.")
    yield from rows_of(loaded.with_format("arrow").iter(ROWS_PER_READ), source.dataset)


def rows_of(batches: Iterable[Any], name: str) -> Rows:
    """Yields the rows of Arrow record batches or tables."""
    number = 0
    for batch in batches:
        if len(set(batch.column_names)) < batch.num_columns:
            raise InputError(f"{name} has two columns of one name. Rename one.")
        with_json = [column for column in batch.schema if _holds_json(column.type)]
        try:
            rows = batch.to_pylist(maps_as_pydicts="strict")
            for row in rows:
                row.update({one.name: _decoded(row[one.name], one.type) for one in with_json})
        except (KeyError, ValueError, OverflowError, RecursionError) as error:
            raise InputError(f"{name}, from row {number + 1}: {error}. Correct it.") from None
        for row in rows:
            number += 1
            yield f"{name}, row {number}", row


def _holds_json(kind: pa.DataType) -> bool:
    parts = (kind.field(index).type for index in range(kind.num_fields))
    return isinstance(kind, pa.JsonType) or any(map(_holds_json, parts))


def _decoded(value: Any, kind: pa.DataType) -> Any:
    """Parses the parts of a value whose type is JSON, in which `datasets` keeps mixed types."""
    if value is None or not _holds_json(kind):
        return value
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {key: _decoded(part, kind.field(key).type) for key, part in value.items()}
    if pa.types.is_map(kind):
        return {key: _decoded(part, kind.item_type) for key, part in value.items()}
    return [_decoded(part, kind.value_type) for part in value]
