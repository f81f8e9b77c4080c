"""Stores a folder as the 16-bit words that differ from another's, which loses nothing.

A small step of training leaves most bfloat16 weights as they were.
"""

import filecmp
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollq.pipeline.system.parallel import in_parallel

SUFFIX = ".delta.parquet"
SCHEMA = pa.schema([pa.field("position", pa.int64(), False), pa.field("word", pa.uint16(), False)])
WORDS_AT_ONCE = 2**22
# Beyond this share of a file's words, a delta saves too little for the work of applying it.
MOST_CHANGED = 0.25


def write_delta(old: Path, new: Path, target: Path) -> bool:
    """Returns False, with only a part written, if the folders differ too much."""
    names = sorted(file.name for file in new.iterdir())
    if names != sorted(file.name for file in old.iterdir()):
        return False
    return all(in_parallel(lambda n: _write(old / n, new / n, target / f"{n}{SUFFIX}"), names))


def apply_delta(delta: Path, folder: Path) -> None:
    """Changes the old folder's files in place."""

    def apply(file: Path) -> None:
        words = np.memmap(folder / file.name.removesuffix(SUFFIX), np.uint16, "r+")
        with pq.ParquetFile(file) as changes:
            for some in changes.iter_batches(WORDS_AT_ONCE):
                words[some["position"].to_numpy()] = some["word"].to_numpy()

    in_parallel(apply, delta.glob(f"*{SUFFIX}"))


def _write(old: Path, new: Path, target: Path) -> bool:
    size = new.stat().st_size
    if new.suffix != ".safetensors" or size % 2 or size != old.stat().st_size:
        return filecmp.cmp(old, new, shallow=False)
    before, after, changed = np.memmap(old, np.uint16, "r"), np.memmap(new, np.uint16, "r"), 0
    encoding = {"position": "DELTA_BINARY_PACKED", "word": "BYTE_STREAM_SPLIT"}
    with pq.ParquetWriter(
        target, SCHEMA, compression="zstd", use_dictionary=False, column_encoding=encoding
    ) as writer:
        for start in range(0, len(after), WORDS_AT_ONCE):
            part = slice(start, start + WORDS_AT_ONCE)
            positions = start + np.flatnonzero(before[part] != after[part])
            if (changed := changed + len(positions)) > MOST_CHANGED * len(after):
                return False
            writer.write_table(pa.table([positions, np.asarray(after[positions])], schema=SCHEMA))
    return True
