"""Per-token values move between Arrow and NumPy unchanged, and are never joined in one chunk."""

import numpy as np
import pyarrow as pa
import pytest

from rollq.schemas import token_columns
from rollq.schemas.token_columns import arrays_of, column_of, lengths_of

ROWS = [[1, 0, 1], [], [0], [1, 1, 1, 1, 0], [0, 1]]


@pytest.mark.parametrize("kind", [pa.int32(), pa.float32(), pa.bool_()], ids=str)
def test_lists_survive_any_chunks_and_slices(kind, monkeypatch):
    monkeypatch.setattr(token_columns, "CHUNK_VALUES", 4)
    column = column_of(map(np.array, ROWS), pa.list_(kind))
    assert (column.type, column.num_chunks, column.to_pylist()) == (pa.list_(kind), 3, ROWS)
    for start in range(len(ROWS)):
        assert [row.tolist() for row in arrays_of(column[start:])] == ROWS[start:]
        assert lengths_of(column[start:]).tolist() == list(map(len, ROWS[start:]))
