"""Opens a data file as text, whatever it is compressed and encoded with."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from rollq.schemas.limits import MAX_ROW_BYTES, too_large

BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
WESTERN = "cp1252"
# Valid UTF-8 beyond ASCII, or a whole word of other bytes as Cyrillic or Chinese would give.
NOT_WESTERN = re.compile(r"[^\x00-\x7f\udc80-\udcff]|[\udc80-\udcff]{4}")


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_gzip else path.open("rb")  # type: ignore[return-value]


def open_text(path: Path, encoding: str) -> IO[str]:
    """Bytes that are not of the encoding come through, to be refused with their line."""
    return io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape")


def encoding_of(path: Path, stated: str | None) -> str:
    with open_bytes(path) as file:
        start = file.read(4)
    marked = next((name for mark, name in BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)
    if known := marked or stated:
        return known
    if b"\0" in start[:2]:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    encoding = "utf-8"
    with open_text(path, "utf-8") as text:
        while block := text.read(2**20):
            if not block.isascii():
                if NOT_WESTERN.search(block):
                    return "utf-8"
                encoding = WESTERN
    return encoding


def lines_of(text: IO[str], name: str) -> Iterator[str]:
    """Split at CR and LF only, where `splitlines` would split at U+2028 too."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_BYTES + 1), ""), start=1):
        if len(line) > MAX_ROW_BYTES:
            raise too_large(f"{name}, line {number}")
        # Files that were joined may have a byte-order mark on any line.
        yield line.removeprefix("\ufeff")
