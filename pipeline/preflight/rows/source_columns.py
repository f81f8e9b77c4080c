"""Gives the rows of a named source the columns by which the job reads all of its rows."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from rollq.pipeline.data.columns import (
    RESPONSE,
    NoColumn,
    Row,
    UsualNames,
    find_column,
    plain_name,
    text_of,
    value_at,
    value_or_none,
)
from rollq.pipeline.data.conversation import written_prompt
from rollq.pipeline.data.prompt_parts import is_empty
from rollq.pipeline.data.turns import Unreadable
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from rollq.schemas.sections.sources import FileSource, HubSource, name_of

# verl's name for the column that says where a row is from.
SOURCE_COLUMN = "data_source"


class Wanted(NamedTuple):
    """A column that the job reads of every row, or of every row that one reward scores."""

    # The job's key for it, and the column that this names.
    key: str
    named: str | None
    usual: UsualNames


class SourceColumns:
    """One source's own columns, whose values it copies to the job's.

    `resolved` has the job's columns by key. The first source that has one decides it.
    """

    def __init__(
        self, job: Job, entry: FileSource | HubSource, key: str, resolved: dict[str, str]
    ) -> None:
        self._job = job
        self._entry = entry
        self._key = key
        self._resolved = resolved
        # By the job's key and a row's columns, the usual one among those.
        self._found: dict[tuple[str, ...], str | None] = {}
        # By the job's column, the source's own that was last copied to it.
        self._copied: dict[str, str] = {}

    def with_name(self, row: Row) -> Row:
        """Returns a copy of a row, with the source's name unless the row has its own."""
        if is_empty(row.get(SOURCE_COLUMN)):
            return row | {SOURCE_COLUMN: name_of(self._entry)}
        return dict(row)

    def copy_prompt(self, place: str, row: Row, wanted: Wanted) -> None:
        own, target = self._own_and_target(place, row, wanted, "prompt_column")
        if own is None or own == target:
            return
        prompt = value_at(row, own)
        with contextlib.suppress(Unreadable):
            prompt = written_prompt(self._job.data.model_copy(update={"prompt_column": own}), row)
        # Only beside `instruction` does the job take `input` for the rest of the question.
        rest = value_or_none(row, "input")
        if plain_name(own) == "instruction" and isinstance(prompt, str) and not is_empty(rest):
            prompt = f"{prompt}\n{text_of(rest)}"
        if (plain_name(own), plain_name(target)) == ("input", "instruction"):
            del row[own]
        row[target] = prompt
        self._copied[target] = own

    def copy_answer(self, place: str, row: Row, wanted: Wanted) -> None:
        own, target = self._own_and_target(place, row, wanted, "answer_column")
        if own is not None and own != target:
            row[target] = value_or_none(row, own)
            self._copied[target] = own

    def copy_response(self, place: str, row: Row) -> None:
        own = self._entry.response_column
        if own:
            named = getattr(self._job.algorithm, "response_column", None)
            row[named or RESPONSE.preferred[0]] = self._required(place, row, "response_column", own)

    @contextlib.contextmanager
    def naming_own_columns(self) -> Iterator[None]:
        """Has an error about a row name its column as the user's file does."""
        try:
            yield
        except InputError as error:
            message = str(error)
            for target, own in self._copied.items():
                message = message.replace(f"'{target}' is ", f"'{own}' is ", 1)
            raise InputError(message) from None

    def _own_and_target(
        self, place: str, row: Row, wanted: Wanted, entry_key: str
    ) -> tuple[str | None, str]:
        """Returns the source's column for what is wanted, if it has one, and the job's."""
        own = getattr(self._entry, entry_key)
        if own:
            self._required(place, row, entry_key, own)
            return own, self._resolved.setdefault(wanted.key, wanted.named or own)
        target = self._resolved.get(wanted.key)
        if target is None or (wanted.named and target in row):
            return None, ""
        shape = (wanted.key, *row)
        if shape not in self._found:
            self._found[shape] = None
            with contextlib.suppress(NoColumn):
                self._found[shape] = find_column(row, wanted.usual)
        return self._found[shape], target

    def _required(self, place: str, row: Row, entry_key: str, column: str) -> Any:
        try:
            return value_at(row, column)
        except NoColumn as error:
            raise InputError(f"{self._key}.{entry_key}: {place} {error}") from None
