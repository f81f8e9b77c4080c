"""Opens a data file as text, whatever it is compressed and encoded with."""

import gzip
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from rollq.schemas.limits import MAX_ROW_BYTES, too_large

GZIP_SIGNATURE = b"\x1f\x8b"
WINDOWS_1252 = "cp1252"
# What `json.detect_encoding` calls the forms that start with a byte-order mark.
MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")
# Valid UTF-8 beyond ASCII, or a whole word of other bytes as Cyrillic or Chinese would give.
NOT_WINDOWS_1252 = re.compile(r"[^\x00-\x7f\udc80-\udcff]|[\udc80-\udcff]{4}")
CHARACTERS_PER_READ = 2**20


def open_bytes(path: Path) -> IO[bytes]:
    """Opens a file, and decompresses it if it is gzipped."""
    with path.open("rb") as file:
        is_gzip = file.read(len(GZIP_SIGNATURE)) == GZIP_SIGNATURE
    return gzip.open(path) if is_gzip else path.open("rb")  # type: ignore[return-value]


def open_text(path: Path, encoding: str) -> IO[str]:
    """Opens a file as text. Invalid bytes become surrogates, to be refused with their line."""
    return io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape")


def encoding_of(path: Path, stated: str | None) -> str:
    """Returns the encoding to read a file in. A byte-order mark wins over the stated one."""
    with open_bytes(path) as file:
        # It tells the forms of Unicode apart by a mark, or by the zero bytes of an ASCII start.
        unicode_form = json.detect_encoding(file.read(4))
    if stated and unicode_form not in MARKED_ENCODINGS:
        return stated
    if unicode_form == "utf-8" and _is_windows_1252(path):
        return WINDOWS_1252
    return unicode_form


def _is_windows_1252(path: Path) -> bool:
    """Tells whether all that a file has beyond ASCII is invalid as UTF-8, and in short runs.

    Statistical detectors, such as chardet and charset-normalizer, cannot do this job. At any
    threshold they take some damaged UTF-8 for Windows-1252, which would garble it in silence.
    """
    has_other_bytes = False
    with open_text(path, "utf-8") as text:
        while block := text.read(CHARACTERS_PER_READ):
            if block.isascii():
                continue
            if NOT_WINDOWS_1252.search(block):
                return False
            has_other_bytes = True
    return has_other_bytes


def lines_of(text: IO[str], name: str) -> Iterator[str]:
    """Yields a file's lines. They end at CR and LF only, and not at U+2028 as in `splitlines`."""
    number = 0
    while line := text.readline(MAX_ROW_BYTES + 1):
        number += 1
        if len(line) > MAX_ROW_BYTES:
            raise too_large(f"{name}, line {number}")
        # Files that were joined may have a byte-order mark on any line.
        yield line.removeprefix("\ufeff")
