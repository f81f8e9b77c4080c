"""Turns what a job names as its data into rows, each with its place for messages."""

import glob
import os
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from rollq.pipeline.data.columns import PROMPT, Row
from rollq.pipeline.data.readers.json_rows import json_rows
from rollq.pipeline.data.readers.table_rows import Table
from rollq.pipeline.data.readers.text_file import (
    WINDOWS_1252,
    encoding_of,
    lines_of,
    open_bytes,
    open_text,
)
from rollq.schemas.errors import InputError, describe
from rollq.schemas.sections.data import DataConfig, Format, HubData, Source
from rollq.schemas.template import fields_of

FORMATS: dict[str, Format] = {".csv": "csv", ".tsv": "tsv", ".txt": "text", ".parquet": "parquet"}
# What a file is, by its first four bytes.
UNSUPPORTED_FILES = {
    b"PK\x03\x04": "a zip or Excel file",
    b"\xd0\xcf\x11\xe0": "an Excel file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zX": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"\xff\xff\xff\xff": "an Arrow file",
}
PARQUET_SIGNATURE = b"PAR1"
ROWS_PER_READ = 256

# Each row comes with its place, such as "train.csv, line 7".
Rows = Iterator[tuple[str, Row]]


def read_rows(source: Source, data: DataConfig, notes: dict[str, str]) -> Rows:
    """Yields a source's rows, and adds to `notes` what it took for granted in reading them."""
    if isinstance(source, HubData):
        yield from _hub_rows(source)
        return
    paths = files_of(source)
    repeated = [path for path, count in Counter(paths).items() if count > 1]
    if repeated:
        notes["repeated_file"] = f"{repeated[0].name} is named twice, so its rows are there twice."
    folder = os.path.commonpath([path.absolute().parent for path in paths])
    for path in paths:
        name = str(path.absolute().relative_to(folder))
        is_empty = True
        try:
            for place, row in _file_rows(path, name, data, notes):
                is_empty = False
                yield place, row
        except UnicodeError as error:
            raise InputError(f"{name}: {error}. Save it as UTF-8, or set data.encoding.") from None
        except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
            cause = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
            raise InputError(f"cannot read {path}: {cause}. Check that it is whole.") from None
        if is_empty:
            raise InputError(f"{name} has no rows. Add some, or leave the file out.")


def files_of(source: Source | None) -> list[Path]:
    """Lists the files that a source names, in order. A hub data set has none."""
    if isinstance(source, str):
        return _expand(source)
    if isinstance(source, list):
        return [path for pattern in source for path in _expand(pattern)]
    return []


def _expand(pattern: str) -> list[Path]:
    """Lists the files that a path or a glob names, sorted."""
    if Path(pattern).is_file():
        return [Path(pattern)]
    if Path(pattern).is_dir():
        raise InputError(f"{pattern} is a folder. Name its files, such as {pattern}/*.parquet.")
    # Only what follows the deepest real folder is a glob, as that folder's name may have brackets.
    absolute = Path(pattern).absolute()
    root = next(folder for folder in absolute.parents if os.path.isdir(folder))  # noqa: PTH112
    rest = str(absolute.relative_to(root))
    found = [root / name for name in glob.glob(rest, root_dir=root, recursive=True)]  # noqa: PTH207
    files = sorted(filter(Path.is_file, found))
    if not files:
        raise InputError(
            f"cannot read {pattern}: there is no such file. A path in a job file is relative to "
            "that file; for a hub data set write {dataset: ID}."
        )
    return files


def _file_rows(path: Path, name: str, data: DataConfig, notes: dict[str, str]) -> Rows:
    """Yields one file's rows, by the reader for its format."""
    file_format = _format_of(path, name, data.format)
    if file_format == "parquet":
        yield from _parquet_rows(path, name)
        return
    encoding = encoding_of(path, data.encoding)
    if encoding == WINDOWS_1252 and not data.encoding:
        notes["encoding"] = (
            f"{name} is not UTF-8, and was read as Windows-1252. Set data.encoding if that is "
            "wrong, or to cp1252 if it is right."
        )
    with open_text(path, encoding) as text:
        if file_format == "json":
            yield from json_rows(text, name)
        elif file_format == "text":
            yield from _text_rows(text, name, data.prompt_column or "prompt")
        else:
            usual_delimiter = "\t" if file_format == "tsv" else ","
            table = Table(text, name, _prompt_columns(data), usual_delimiter)
            if table.title:
                notes["title"] = (
                    f"What stands above the header of {name} is not used: '{table.title[0][:60]}'."
                )
            yield from table.rows()


def _format_of(path: Path, name: str, stated: Format | Literal["auto"]) -> Format:
    """Returns the stated format, or for `auto` the one that the file's start or name shows."""
    with open_bytes(path) as file:
        start = file.read(4)
    if start in UNSUPPORTED_FILES:
        raise InputError(f"{name} is {UNSUPPORTED_FILES[start]}. Save it as CSV, JSON or Parquet.")
    if stated != "auto":
        return stated
    if start == PARQUET_SIGNATURE:
        return "parquet"
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return FORMATS.get(suffix, "json")


def _text_rows(text: IO[str], name: str, column: str) -> Rows:
    """Yields each line that is not blank as a row of one column."""
    for number, line in enumerate(lines_of(text, name), start=1):
        if line.strip():
            yield f"{name}, line {number}", {column: line.removesuffix("\n")}


def _prompt_columns(data: DataConfig) -> list[str]:
    """Lists the columns that the prompt may come from, by which a table's header is found."""
    if not data.reads_prompt_column:
        return fields_of(data.prompt_template)
    if data.prompt_column:
        return [data.prompt_column]
    return [*PROMPT.preferred, *PROMPT.others]


def _parquet_rows(path: Path, name: str) -> Rows:
    with (
        open_bytes(path) as file,
        pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table,
    ):
        yield from _arrow_rows(table.iter_batches(ROWS_PER_READ, use_threads=False), name)


def _hub_rows(source: HubData) -> Rows:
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
    yield from _arrow_rows(loaded.with_format("arrow").iter(ROWS_PER_READ), source.dataset)


def _arrow_rows(batches: Iterator[Any], name: str) -> Rows:
    """Yields the rows of Arrow record batches or tables."""
    number = 0
    for batch in batches:
        if len(set(batch.column_names)) < batch.num_columns:
            raise InputError(f"{name} has two columns of one name. Rename one.")
        try:
            rows = batch.to_pylist(maps_as_pydicts="strict")
        except (KeyError, ValueError, OverflowError) as error:
            raise InputError(f"{name}, from row {number + 1}: {error}. Correct it.") from None
        for row in rows:
            number += 1
            yield f"{name}, row {number}", row
