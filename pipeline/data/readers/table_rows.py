"""Reads CSV and TSV files. Every cell stays the text that it is, such as 007.

Whatever has to be guessed about a file's form is in `table_guesses`.
"""

import csv
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from typing import IO

from rollq.pipeline.data.columns import Row
from rollq.pipeline.data.readers import table_guesses
from rollq.pipeline.data.readers.text_file import lines_of
from rollq.schemas.errors import InputError
from rollq.schemas.limits import MAX_ROW_BYTES

csv.field_size_limit(MAX_ROW_BYTES)


class Table:
    """An open CSV or TSV file. Its header must have at least one of the `wanted` column names."""

    def __init__(
        self, text: IO[str], name: str, wanted: Collection[str], usual_delimiter: str
    ) -> None:
        self._text = text
        self._name = name
        first_lines = list(itertools.islice(self._lines(), table_guesses.MAX_TITLE_LINES + 1))
        self._header = table_guesses.find_header(first_lines, name, wanted, usual_delimiter)
        self.title = table_guesses.title_of(first_lines, self._header)

    def rows(self) -> Iterator[tuple[str, Row]]:
        """Yields the place and the values of each row that is not blank."""
        header = self._header
        names = self._column_names()
        # Unnamed columns at the right edge do not count, and must be empty.
        width = max(number for number, cell in enumerate(header.cells, start=1) if cell.strip())
        quoted = not table_guesses.quotes_are_characters(header, self._quotes_pair_up)
        for line, cells in self._records(quoted=quoted):
            if not any(map(str.strip, cells)):
                continue
            place = self._place(line)
            self._check_cells(cells, width, place)
            named_cells = zip(names, cells, strict=False)
            yield place, {name: table_guesses.value_of(cell, place) for name, cell in named_cells}

    def _column_names(self) -> list[str]:
        cells = enumerate(self._header.cells, start=1)
        names = [cell.strip() or f"column_{number}" for number, cell in cells]
        commonest, count = Counter(names).most_common(1)[0]
        if count > 1:
            place = self._place(self._header.line)
            raise InputError(f"{place}: the column '{commonest}' appears twice. Rename one.")
        return names

    def _check_cells(self, cells: list[str], width: int, place: str) -> None:
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise InputError(
                f"{place}: the row has {len(cells)} cells and the header {width}. "
                f"Put double quotes around a cell that holds {self._header.delimiter!r} or a "
                "line break, and remove what is no row."
            )
        if cells == self._header.cells:
            raise InputError(f"{place}: the header is there again. Remove it.")
        if table_guesses.has_joined_rows(self._header, cells):
            raise InputError(
                f"{place}: a quoted cell has both tabs and line breaks, as when a stray quote "
                'joins rows. Write a quote as "" in a quoted cell, or save the file as JSONL.'
            )

    def _quotes_pair_up(self) -> bool:
        """Tells whether the whole file can be read with quotes around its cells."""
        try:
            for _ in self._records(quoted=True):
                pass
        except InputError:
            return False
        return True

    def _records(self, *, quoted: bool) -> Iterator[tuple[int, list[str]]]:
        """Yields the first line and the cells of each record below the header."""
        header = self._header
        reader = csv.reader(
            itertools.islice(self._lines(), header.line, None),
            delimiter=header.delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=table_guesses.is_padded(header),
            strict=True,
        )
        line = header.line + 1
        try:
            for cells in reader:
                yield line, cells
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{self._place(line)}: {error}. Close each quoted cell, and write a quote inside "
                'one as "".'
            ) from None

    def _lines(self) -> Iterator[str]:
        """Reads the file's lines again from its start."""
        self._text.seek(0)
        return lines_of(self._text, self._name)

    def _place(self, line: int) -> str:
        return f"{self._name}, line {line}"
