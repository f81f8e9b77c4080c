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
SCHEMA = pa.schema(
    [
        pa.field("position", pa.int64(), nullable=False),
        pa.field("word", pa.uint16(), nullable=False),
    ]
)
COLUMN_ENCODING = {"position": "DELTA_BINARY_PACKED", "word": "BYTE_STREAM_SPLIT"}
WORDS_AT_ONCE = 2**22
# Beyond this share of a file's words, a delta saves too little for the work of applying it.
MAX_CHANGED_SHARE = 0.25


def write_delta(old: Path, new: Path, target: Path) -> bool:
    """Writes into `target` what changes the folder `old` into `new`.

    Returns False, with only a part written, if the folders differ too much.
    """
    names = sorted(file.name for file in new.iterdir())
    if names != sorted(file.name for file in old.iterdir()):
        return False

    def write(name: str) -> bool:
        return _write_file_delta(old / name, new / name, target / f"{name}{SUFFIX}")

    return all(in_parallel(write, names))


def apply_delta(delta: Path, folder: Path) -> None:
    """Changes the files of the old version in `folder` into those of the new one, in place."""

    def apply(file: Path) -> None:
        words = np.memmap(folder / file.name.removesuffix(SUFFIX), np.uint16, "r+")
        with pq.ParquetFile(file) as parquet:
            for changes in parquet.iter_batches(WORDS_AT_ONCE):
                words[changes["position"].to_numpy()] = changes["word"].to_numpy()

    in_parallel(apply, delta.glob(f"*{SUFFIX}"))


def _write_file_delta(old: Path, new: Path, target: Path) -> bool:
    """Writes the words of one file that changed, and returns whether a delta will do for it."""
    size = new.stat().st_size
    has_matching_words = (
        new.suffix == ".safetensors" and size % 2 == 0 and size == old.stat().st_size
    )
    if not has_matching_words:
        # Such a file gets no delta, so it must be unchanged.
        return filecmp.cmp(old, new, shallow=False)
    before = np.memmap(old, np.uint16, "r")
    after = np.memmap(new, np.uint16, "r")
    changed = 0
    with pq.ParquetWriter(
        target, SCHEMA, compression="zstd", use_dictionary=False, column_encoding=COLUMN_ENCODING
    ) as writer:
        for start in range(0, len(after), WORDS_AT_ONCE):
            part = slice(start, start + WORDS_AT_ONCE)
            positions = start + np.flatnonzero(before[part] != after[part])
            changed += len(positions)
            if changed > MAX_CHANGED_SHARE * len(after):
                return False
            writer.write_table(pa.table([positions, np.asarray(after[positions])], schema=SCHEMA))
    return True
