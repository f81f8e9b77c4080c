"""Reads CSV and TSV files. Every cell stays the text that it is, such as 007."""

import ast
import contextlib
import csv
import itertools
import json
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator
from typing import IO, Any, NamedTuple

from rollq.pipeline.data.columns import Row, plain_name
from rollq.pipeline.data.readers.text_file import lines_of
from rollq.schemas.errors import InputError, suggest
from rollq.schemas.limits import MAX_ROW_BYTES

DELIMITERS = ",;\t|"
LINES_BEFORE_HEADER = 20
MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")

csv.field_size_limit(MAX_ROW_BYTES)


class Table:
    """`wanted` are names of which the header has at least one, by which it is told from a title."""

    def __init__(self, text: IO[str], name: str, wanted: Collection[str], usual: str) -> None:
        self._text, self._name = text, name
        lines = list(itertools.islice(self._lines(), LINES_BEFORE_HEADER + 1))
        self._header = header = _find_header(lines, name, wanted, usual)
        # What stands above the header.
        self.title = [line.strip() for line in lines[: header.line - 1] if re.search(r"\w", line)]

    def rows(self) -> Iterator[tuple[str, Row]]:
        cells = self._header.cells
        names = [cell.strip() or f"column_{place + 1}" for place, cell in enumerate(cells)]
        if (repeated := Counter(names).most_common(1)[0])[1] > 1:
            place = self._place(self._header.line)
            raise InputError(f"{place}: the column '{repeated[0]}' appears twice. Rename one.")
        named = max(place for place, cell in enumerate(cells, start=1) if cell.strip())
        for line, record in self._records(self._quoting()):
            if not any(map(str.strip, record)):
                continue
            if len(record) < named or any(map(str.strip, record[named:])):
                raise InputError(
                    f"{self._place(line)}: the row has {len(record)} cells and the header {named}. "
                    f"Put double quotes around a cell that holds {self._header.delimiter!r} or a "
                    "line break, and remove what is no row."
                )
            if record == cells:
                raise InputError(f"{self._place(line)}: the header is there again. Remove it.")
            place = self._place(line)
            if self._header.delimiter == "\t" and any(map(_has_rows, record)):
                raise InputError(
                    f"{place}: a quoted cell has both tabs and line breaks, as when a stray quote "
                    'joins rows. Write a quote as "" in a quoted cell, or save the file as JSONL.'
                )
            yield place, {n: _value(cell, place) for n, cell in zip(names, record, strict=False)}

    def _quoting(self) -> Any:
        """Some programs quote cells between tabs, and for others a quote is just a character."""
        try:
            if self._header.delimiter == "\t":
                deque(self._records(csv.QUOTE_MINIMAL), maxlen=0)
        except InputError:
            if '"' not in self._header.text:
                return csv.QUOTE_NONE
        return csv.QUOTE_MINIMAL

    def _records(self, quoting: Any) -> Iterator[tuple[int, list[str]]]:
        header = self._header
        reader = csv.reader(
            itertools.islice(self._lines(), header.line, None),
            delimiter=header.delimiter,
            quoting=quoting,
            skipinitialspace=f"{header.delimiter} " in header.text,
            strict=True,
        )
        line = header.line + 1
        try:
            for record in reader:
                yield line, record
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{self._place(line)}: {error}. Close each quoted cell, and write a quote inside "
                'one as "".'
            ) from None

    def _lines(self) -> Iterator[str]:
        self._text.seek(0)
        return lines_of(self._text, self._name)

    def _place(self, line: int) -> str:
        return f"{self._name}, line {line}"


class _Header(NamedTuple):
    line: int
    text: str
    delimiter: str
    cells: list[str]


def _find_header(lines: list[str], name: str, wanted: Collection[str], usual: str) -> _Header:
    readings = [
        _Header(number, line, delimiter, cells)
        for number, line in enumerate(lines, start=1)
        for delimiter in dict.fromkeys(usual + DELIMITERS)
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]

    def width(header: _Header) -> int:
        return sum(bool(cell.strip()) for cell in header.cells)

    names = set(map(plain_name, wanted))
    if fitting := [header for header in readings if names & set(map(plain_name, header.cells))]:
        # A title may be just such a name too, but a row below a header of several is no header.
        first = next((header for header in fitting if width(header) > 1), fitting[0])
        is_title = all(width(h) < 2 for h in readings if h.line < first.line) and width(first) > 1
        line = first.line if is_title else fitting[0].line
        found = max((h for h in fitting if h.line == line), key=lambda h: (width(h), len(h.cells)))
        above = [h for h in readings if h.line < line and h.delimiter == found.delimiter]
        # Two lines as wide as it are a header and a row, not a title.
        if width(found) < 2 or sum(width(h) == width(found) for h in above) < 2:
            return found
    if not any(map(width, readings)):
        raise InputError(f"{name} has no rows. Add a header, and a row for each prompt.")
    likeliest = max([h for h in readings if width(h)][: 4 * len(DELIMITERS)], key=width)
    column = next(iter(wanted))
    raise InputError(
        f"{name}, line {likeliest.line}: no header has a column '{column}'. Add a header, or set "
        f"data.prompt_column. {suggest(column, [cell[:60] for cell in likeliest.cells])}"
    )


def _has_rows(cell: str) -> bool:
    """Whether every line of it has a tab, but for a last one that ends in a row's first cell."""
    *lines, _ = cell.split("\n")
    return bool(lines) and all(re.search(r"\S\t+\S", line) for line in lines)


def _value(cell: str, place: str) -> object:
    """A list of messages, as JSON or as pandas writes it, would else be taken for a question."""
    if not (cell.startswith("[") and MESSAGES.match(cell)):
        return cell
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell)
    if cell.rstrip().endswith("}]"):
        raise InputError(f"{place}: a list of messages cannot be read. Write it as JSON.")
    return cell
