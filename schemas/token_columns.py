"""Moves per-token values between Arrow and NumPy, with no Python object for each token."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

# A column is built in chunks of about this many values, so its 32-bit offsets never overflow.
CHUNK_VALUES = 2**20


def arrays_of(column: pa.ChunkedArray) -> list[NDArray[Any]]:
    """Returns each rollout's list as an array. Numbers are read-only views of the column."""
    arrays = []
    for chunk in column.chunks:
        values = chunk.flatten().to_numpy(zero_copy_only=False)
        offsets = chunk.offsets.to_numpy()
        arrays += np.split(values, offsets[1:] - offsets[0])[:-1]
    return arrays


def lengths_of(column: pa.ChunkedArray) -> NDArray[np.int64]:
    """Returns the length of each rollout's list."""
    return np.asarray(pc.list_value_length(column).to_numpy(), dtype=np.int64)


def column_of(arrays: Iterable[ArrayLike], kind: pa.ListType) -> pa.ChunkedArray:
    """Makes a column of lists from each rollout's array."""
    dtype = pa.array([], kind.value_type).to_numpy(zero_copy_only=False).dtype
    chunks = []
    pending: list[NDArray[Any]] = []
    pending_values = 0
    for array in arrays:
        pending.append(np.asarray(array, dtype=dtype))
        pending_values += len(pending[-1])
        if pending_values >= CHUNK_VALUES:
            chunks.append(_as_lists(pending, kind))
            pending = []
            pending_values = 0
    if pending:
        chunks.append(_as_lists(pending, kind))
    return pa.chunked_array(chunks, kind)


def joined(arrays: Iterable[NDArray[Any]], size: int) -> NDArray[np.float64]:
    """Lays arrays of `size` values in all end to end. It keeps only one of them at a time."""
    flat = np.empty(size)
    end = 0
    for array in arrays:
        flat[end : end + len(array)] = array
        end += len(array)
    assert end == size
    return flat


def _as_lists(arrays: Sequence[NDArray[Any]], kind: pa.ListType) -> pa.ListArray:
    offsets = pa.array(np.cumsum([0, *map(len, arrays)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, np.concatenate(arrays), kind)
