"""Reads rows that were given in memory: a list of dicts, a data set, a data frame or a table."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rollq.pipeline.data.dataset import Dataset
from rollq.pipeline.data.readers.arrow_rows import ROWS_PER_READ, Rows, rows_of
from rollq.schemas.errors import InputError
from rollq.schemas.given import object_named
from rollq.schemas.limits import too_deep


@dataclass(frozen=True)
class StoredRows:
    """Some rows that another job has stored, which keep their places in the user's files."""

    dataset: Dataset
    indices: range


def memory_rows(name: str) -> Rows:
    """Yields the rows of the object that has this name in the job."""
    is_empty = True
    try:
        for place, row in _rows_in(object_named(name), name):
            is_empty = False
            yield place, row
    except (pa.ArrowException, ValueError, OverflowError) as error:
        cause = ", ".join(map(str, error.args))
        raise InputError(
            f"{name} cannot be read as a table: {cause}. Give each column one type, or give a "
            "list of dicts."
        ) from None
    if is_empty:
        raise InputError(f"{name} has no rows. Add some.")


def _rows_in(data: Any, name: str) -> Rows:
    if isinstance(data, StoredRows):
        return ((data.dataset.place(index), data.dataset[index]) for index in data.indices)
    if isinstance(data, list | tuple):
        return _rows_of_dicts(data, name)
    if hasattr(data, "with_format"):
        if data.format["type"] == "custom":
            return _rows_of_dicts(data, name)  # Only so is its `set_transform` applied.
        return rows_of(data.with_format("arrow").iter(ROWS_PER_READ), name)
    if hasattr(data, "reset_index"):
        # An index of pandas is a column only if it has a name of its own.
        named = [name for name in data.index.names if name and name not in data.columns]
        data = data.reset_index(named).reset_index(drop=True)
    return rows_of(pa.table(data).to_batches(ROWS_PER_READ), name)


def _rows_of_dicts(rows: Iterable[Any], name: str) -> Rows:
    for number, row in enumerate(rows, start=1):
        place = f"{name}, row {number}"
        if not isinstance(row, Mapping):
            raise InputError(f"{place}: it is a {type(row).__name__}. Make each row a dict.")
        try:
            yield place, _plain(row)
        except RecursionError:
            raise too_deep(place) from None


def _plain(value: Any) -> Any:
    """Returns a copy as JSON would hold it, without tuples and NumPy's types."""
    if isinstance(value, Mapping):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return _plain(value.tolist()) if hasattr(value, "tolist") else value
