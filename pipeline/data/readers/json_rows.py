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

EXPECTED_FORM = (
    'The file must be JSON Lines, with one object such as {"prompt": "What is 1 + 1?"} a line, or '
    "a JSON array of them. For another form, set data.format."
)
CHARACTERS_PER_READ = 2**20
# An error this near the buffer's end may only mean that the value goes on beyond it.
NEAR_THE_END = 16
BLANK = re.compile(r"[\s\ufeff]*")


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> Row:
    """Makes an object of its pairs. By itself json would keep the last of two equal keys."""
    row = dict(pairs)
    if len(row) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key '{key}' appears twice")
            seen.add(key)
    return row


DECODER = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)


def json_rows(text: IO[str], name: str) -> Iterator[tuple[str, Row]]:
    """Yields the place and the values of each row, whichever of the forms the file has."""
    first_line = text.read(CHARACTERS_PER_READ).strip().partition("\n")[0].strip()
    text.seek(0)
    if first_line.startswith("{") and first_line.endswith("}"):
        return _rows_by_line(text, name)
    return _Stream(text, name).rows()


def _rows_by_line(text: IO[str], name: str) -> Iterator[tuple[str, Row]]:
    for number, line in enumerate(lines_of(text, name), start=1):
        if not line.strip():
            continue
        place = f"{name}, line {number}"
        try:
            row = DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            column = f", column {error.pos + 1}" if hasattr(error, "pos") else ""
            raise _refusal(place + column, error) from None
        yield place, _as_row(row, place)


class _Stream:
    """A reader of objects that may span lines, in an array or one after another.

    It keeps only a part of the file in memory.
    """

    def __init__(self, text: IO[str], name: str) -> None:
        self._text = text
        self._name = name
        self._buffer = ""
        # The next character to read: its place in the buffer, and its line in the file.
        self._position = 0
        self._line = 1

    def rows(self) -> Iterator[tuple[str, Row]]:
        in_array = self._take("[")
        for number in itertools.count(1):
            is_at_end = self._take("]") if in_array else not self._peek()
            if is_at_end:
                break
            if in_array and number > 1 and not self._take(","):
                raise InputError(f"{self._place(number)}: a comma or ] is missing. {EXPECTED_FORM}")
            self._skip_blanks()
            place = self._place(number)
            yield place, _as_row(self._read_value(number), place)
        if self._peek():
            raise InputError(
                f"{self._name}, line {self._line}: text follows the array. {EXPECTED_FORM}"
            )

    def _read_value(self, number: int) -> object:
        """Decodes the next value, and reads more of the file for as long as it is cut off."""
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._position)
            except (ValueError, RecursionError) as error:
                error_position = getattr(error, "pos", self._position)
                is_near_end = len(self._buffer) - error_position < NEAR_THE_END
                if is_near_end or "Unterminated string" in str(error):
                    if len(self._buffer) - self._position > MAX_ROW_BYTES:
                        raise too_large(self._place(number)) from None
                    if self._read_more():
                        continue
                self._move_to(error_position)
                raise _refusal(self._place(number), error) from None
            self._move_to(end)
            return value

    def _skip_blanks(self) -> None:
        while True:
            blanks = next(BLANK.finditer(self._buffer, self._position))
            self._move_to(blanks.end())
            if self._position < len(self._buffer) or not self._read_more():
                return

    def _peek(self) -> str:
        """Returns the next character that is not blank, or nothing at the end of the file."""
        self._skip_blanks()
        return self._buffer[self._position : self._position + 1]

    def _take(self, character: str) -> bool:
        """Moves past this character if it comes next, and returns whether it did."""
        if self._peek() != character:
            return False
        self._position += 1
        return True

    def _read_more(self) -> bool:
        """Extends the buffer, and returns whether the file had any more."""
        # At least doubling it keeps down the attempts to decode a long row.
        unread = len(self._buffer) - self._position
        more = self._text.read(max(CHARACTERS_PER_READ, unread))
        if not more:
            return False
        self._buffer = self._buffer[self._position :] + more
        self._position = 0
        return True

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _place(self, number: int) -> str:
        return f"{self._name}, line {self._line} (row {number})"


def _as_row(value: object, place: str) -> Row:
    if not isinstance(value, dict):
        raise InputError(f"{place}: this is not an object. {EXPECTED_FORM}")
    return value


def _refusal(place: str, error: Exception) -> InputError:
    """Turns the decoder's error into one for the user."""
    if isinstance(error, RecursionError):
        return too_deep(place)
    return InputError(f"{place}: {getattr(error, 'msg', error)}. {EXPECTED_FORM}")
