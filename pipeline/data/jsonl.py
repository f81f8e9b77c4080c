"""Reads JSON Lines files, refusing what is broken by file, line and cause."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollq.schemas.errors import InputError

BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
FORM = 'The file must be JSON Lines: one object a line, such as {"prompt": "What is 1 + 1?"}.'


def read_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with its line number. Blank lines are no rows."""
    with path.open("rb") as file:
        start = file.read(4)
    encodings = (name for mark, name in BYTE_ORDER_MARKS.items() if start.startswith(mark))
    # Iterating a file splits at CR and LF only; `splitlines` would split at U+2028 too.
    with path.open(encoding=next(encodings, "utf-8-sig"), errors="surrogateescape") as lines:
        try:
            for number, line in enumerate(lines, start=1):
                if line.strip():
                    yield number, _parse(line, f"{path}, line {number}")
        except UnicodeError as error:
            raise InputError(f"{path}: {error}. Save the file as UTF-8.") from None


def _parse(line: str, place: str) -> dict[str, Any]:
    try:
        # Files that were joined may have a byte-order mark on any line.
        row = json.loads(line.removeprefix("\ufeff"), object_pairs_hook=_without_repeated_keys)
        json.dumps(row, ensure_ascii=False).encode()
    except UnicodeError:
        raise InputError(f"{place}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{place}, column {error.colno}: {error.msg}. {FORM}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: {error}. {FORM}") from None
    if not isinstance(row, dict):
        raise InputError(f"{place}: this is not an object. {FORM}")
    return row


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key '{max(keys, key=keys.count)}' appears twice")
    return row
