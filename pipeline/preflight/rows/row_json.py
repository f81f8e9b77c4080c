"""Encodes a row as the JSON in which it is stored, and refuses one that cannot be stored."""

import datetime
import decimal
import json
import uuid
from typing import Any

from rollq.pipeline.data.columns import Row
from rollq.schemas.errors import InputError
from rollq.schemas.limits import MAX_NESTING, MAX_ROW_BYTES, too_deep, too_large


def _as_text(value: object) -> str:
    """Returns as text a value of one of Parquet's types that JSON lacks."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise TypeError("binary data") from None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | datetime.timedelta | uuid.UUID):
        return str(value)
    raise TypeError(f"a {type(value).__name__}")


ENCODER = json.JSONEncoder(ensure_ascii=False, default=_as_text)


def encode_row(row: Row, place: str) -> bytes:
    """Returns a row as JSON in UTF-8. Bytes that were invalid in its file are refused here."""
    try:
        encoded = ENCODER.encode(row).encode()
    except UnicodeError:
        raise InputError(
            f"{place}: this is not UTF-8 text. Save the file as UTF-8, or set data.encoding."
        ) from None
    except TypeError as error:
        raise InputError(f"{place}: a column holds {error}, not text. Remove it.") from None
    except RecursionError:
        raise too_deep(place) from None
    if len(encoded) > MAX_ROW_BYTES:
        raise too_large(place)
    # Counting brackets is quick, and clears most rows.
    brackets = encoded.count(b"[") + encoded.count(b"{")
    if brackets > MAX_NESTING and _is_too_deep(row):
        raise too_deep(place)
    return encoded


def _is_too_deep(row: Row) -> bool:
    """Tells whether any list or object is left after going down `MAX_NESTING` levels."""
    level: list[Any] = [row]
    for _ in range(MAX_NESTING):
        next_level = []
        for node in level:
            values = node.values() if isinstance(node, dict) else node
            next_level += [value for value in values if isinstance(value, dict | list)]
        level = next_level
    return bool(level)
