"""Turns what a job names as its data into rows, each with its place for messages."""

import glob
import os
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Literal

import pyarrow as pa

from rollq.pipeline.data.columns import PROMPT
from rollq.pipeline.data.readers import arrow_rows
from rollq.pipeline.data.readers.arrow_rows import Rows
from rollq.pipeline.data.readers.json_rows import json_rows
from rollq.pipeline.data.readers.memory_rows import memory_rows
from rollq.pipeline.data.readers.table_rows import Table
from rollq.pipeline.data.readers.text_file import (
    WINDOWS_1252,
    encoding_of,
    lines_of,
    open_bytes,
    open_text,
)
from rollq.schemas.errors import InputError
from rollq.schemas.given import is_given
from rollq.schemas.sections.data import DataConfig, Format
from rollq.schemas.sections.sources import FileSource, HubData, Source
from rollq.schemas.template import fields_of

FORMATS: dict[str, Format] = {".csv": "csv", ".tsv": "tsv", ".txt": "text", ".parquet": "parquet"}
# What a file is, by its first four bytes.
UNSUPPORTED_FILES = {
    b"PK\x03\x04": "a zip or Excel file",
    b"\xd0\xcf\x11\xe0": "an Excel file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zX": "compressed with xz",
    b"BZh9": "compressed with bzip2",
}
PARQUET_SIGNATURE = b"PAR1"
ARROW_SIGNATURES = (b"\xff\xff\xff\xff", arrow_rows.ARROW_FILE_SIGNATURE)


def read_rows(source: Source | FileSource, data: DataConfig, notes: dict[str, str]) -> Rows:
    """Yields a source's rows, and adds to `notes` what it took for granted in reading them."""
    if isinstance(source, HubData):
        yield from arrow_rows.hub_rows(source)
        return
    prompt_columns = _prompt_columns(data)
    if isinstance(source, FileSource) and data.reads_prompt_column:
        # It need not have the column that the job names.
        data = data.model_copy(update={"prompt_column": source.prompt_column or data.prompt_column})
        prompt_columns = list(dict.fromkeys([*_prompt_columns(data), *PROMPT.all]))
    parts = _parts_of(source)
    paths = [part for part in parts if isinstance(part, Path)]
    repeated = [path for path, count in Counter(paths).items() if count > 1]
    if repeated:
        notes["repeated_file"] = f"{repeated[0].name} is named twice, so its rows are there twice."
    folder = os.path.commonpath([path.absolute().parent for path in paths]) if paths else ""
    for part in parts:
        if isinstance(part, Path):
            name = str(part.absolute().relative_to(folder))
            yield from _explaining_errors(
                _file_rows(part, name, data, prompt_columns, notes), part, name
            )
        else:
            yield from memory_rows(part)


def files_of(source: Source | FileSource | None) -> list[Path]:
    """Lists the files that a source names, in order. A hub data set has none."""
    return [part for part in _parts_of(source) if isinstance(part, Path)]


def _parts_of(source: Source | FileSource | None) -> Sequence[Path | str]:
    """Lists a source's files, and the names of the objects in memory among them."""
    if isinstance(source, str):
        return [source] if is_given(source) else _expand(source)
    if isinstance(source, FileSource):
        return _parts_of(source.path)
    if isinstance(source, list):
        return [part for entry in source for part in _parts_of(entry)]
    return []


def _explaining_errors(rows: Rows, path: Path, name: str) -> Rows:
    """Yields a file's rows, and raises InputError if it cannot be read or has none."""
    is_empty = True
    try:
        for place, row in rows:
            is_empty = False
            yield place, row
    except UnicodeError as error:
        raise InputError(f"{name}: {error}. Save it as UTF-8, or set data.encoding.") from None
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
        raise InputError(f"cannot read {path}: {cause}. Check that it is whole.") from None
    if is_empty:
        raise InputError(f"{name} has no rows. Add some, or leave the file out.")


def _expand(pattern: str) -> list[Path]:
    """Lists the files that a path, a glob or the folder of a saved data set names."""
    if Path(pattern).is_file():
        return [Path(pattern)]
    if Path(pattern).is_dir():
        return arrow_rows.saved_files(Path(pattern))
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


def _file_rows(
    path: Path, name: str, data: DataConfig, prompt_columns: list[str], notes: dict[str, str]
) -> Rows:
    """Yields one file's rows, by the reader for its format."""
    file_format = _format_of(path, name, data.format)
    if file_format == "parquet":
        yield from arrow_rows.parquet_rows(path, name)
        return
    if file_format == "arrow":
        yield from arrow_rows.arrow_file_rows(path, name)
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
            table = Table(text, name, prompt_columns, usual_delimiter)
            if table.title:
                notes["title"] = (
                    f"What stands above the header of {name} is not used: '{table.title[0][:60]}'."
                )
            yield from table.rows()


def _format_of(
    path: Path, name: str, stated: Format | Literal["auto"]
) -> Format | Literal["arrow"]:
    """Returns the stated format, or for `auto` the one that the file's start or name shows."""
    with open_bytes(path) as file:
        start = file.read(4)
    if start in UNSUPPORTED_FILES:
        raise InputError(f"{name} is {UNSUPPORTED_FILES[start]}. Save it as CSV, JSON or Parquet.")
    if start in ARROW_SIGNATURES:
        return "arrow"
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
    return list(PROMPT.all)
