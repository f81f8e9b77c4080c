"""Reads JSON Lines, and JSON arrays of objects, a row at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from rollq.pipeline.data.columns import Row
from rollq.pipeline.data.readers.text_file import lines_of
from rollq.schemas.errors import InputError
from rollq.schemas.limits import MAX_ROW_BYTES, too_deep, too_large

FORM = (
    'The file must be JSON Lines, with one object such as {"prompt": "What is 1 + 1?"} a line, or '
    "a JSON array of them. For another form, set data.format."
)
BLOCK = 2**20
BLANK = re.compile(r"[\s\ufeff]*")


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        seen: set[str] = set()
        repeated = next(key for key, _ in pairs if key in seen or seen.add(key))  # type: ignore[func-returns-value]
        raise ValueError(f"the key '{repeated}' appears twice")
    return row


DECODER = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)


def json_rows(text: IO[str], name: str) -> Iterator[tuple[str, Row]]:
    first_line = text.read(BLOCK).strip().partition("\n")[0].strip()
    text.seek(0)
    if first_line.startswith("{") and first_line.endswith("}"):
        return _lines(text, name)
    return _Stream(text, name).rows()


def _lines(text: IO[str], name: str) -> Iterator[tuple[str, Row]]:
    for number, line in enumerate(lines_of(text, name), start=1):
        if line.strip():
            place = f"{name}, line {number}"
            try:
                row = DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                column = f", column {error.pos + 1}" if hasattr(error, "pos") else ""
                raise _refusal(place + column, error) from None
            yield place, _as_row(row, place)


class _Stream:
    """Objects that may span lines, in an array or one after another. Never the whole file."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._at, self._line = "", 0, 1

    def rows(self) -> Iterator[tuple[str, Row]]:
        in_array = self._take("[")
        for number in itertools.count(1):
            if self._take("]") if in_array else not self._peek():
                break
            if in_array and number > 1 and not self._take(","):
                raise InputError(f"{self._place(number)}: a comma or ] is missing. {FORM}")
            self._peek()
            place = self._place(number)
            yield place, _as_row(self._value(number), place)
        if self._peek():
            raise InputError(f"{self._name}, line {self._line}: text follows the array. {FORM}")

    def _value(self, number: int) -> object:
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._at)
            except (ValueError, RecursionError) as error:
                at = getattr(error, "pos", self._at)
                if len(self._buffer) - at < 16 or "Unterminated string" in str(error):
                    if len(self._buffer) - self._at > MAX_ROW_BYTES:
                        raise too_large(self._place(number)) from None
                    if self._read_on():
                        continue
                self._move_to(at)
                raise _refusal(self._place(number), error) from None
            self._move_to(end)
            return value

    def _peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while True:
            self._move_to(next(BLANK.finditer(self._buffer, self._at)).end())
            if self._at < len(self._buffer) or not self._read_on():
                return self._buffer[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _read_on(self) -> bool:
        if more := self._text.read(max(BLOCK, len(self._buffer) - self._at)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _move_to(self, at: int) -> None:
        self._line += self._buffer.count("\n", self._at, at)
        self._at = at

    def _place(self, number: int) -> str:
        return f"{self._name}, line {self._line} (row {number})"


def _as_row(value: object, place: str) -> Row:
    if not isinstance(value, dict):
        raise InputError(f"{place}: this is not an object. {FORM}")
    return value


def _refusal(place: str, error: Exception) -> InputError:
    if isinstance(error, RecursionError):
        return too_deep(place)
    return InputError(f"{place}: {getattr(error, 'msg', error)}. {FORM}")
