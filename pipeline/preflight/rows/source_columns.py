"""Gives the rows of a named source the columns by which the job reads all of its rows."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from rollq.pipeline.data.columns import (
    OWN_ANSWER,
    OWN_PROMPT,
    OWN_RESPONSE,
    NoColumn,
    Row,
    UsualNames,
    find_column,
    plain_name,
    value_at,
    value_or_none,
)
from rollq.pipeline.data.conversation import Prompt, conversation_of, is_chat_column, written_prompt
from rollq.pipeline.data.prompt_parts import is_empty
from rollq.pipeline.data.turns import Unreadable
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from rollq.schemas.sections.sources import FileSource, HubSource, name_of, named_sources

# verl's name for the column that says where a row is from.
SOURCE_COLUMN = "data_source"


class Wanted(NamedTuple):
    """A column that the job reads of every row, or of every row that one reward scores."""

    # The job's key for it, and the column that this names.
    key: str
    named: str | None
    usual: UsualNames
    is_required: bool = True


class SourceColumns:
    """One source's own columns, whose values it copies to the job's. It overwrites none.

    `resolved` has the job's columns by key. The first source that has one decides it.
    """

    def __init__(
        self, job: Job, entry: FileSource | HubSource, key: str, resolved: dict[str, str]
    ) -> None:
        self._job = job
        self._entry = entry
        self._entries = [*named_sources(job.data.train), *named_sources(job.data.eval)]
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
        copy = self._copy_for(place, row, wanted, "prompt_column", OWN_PROMPT)
        if copy is None:
            return
        own, target = copy
        prompt = value_at(row, own)
        with contextlib.suppress(Unreadable):
            prompt = self._read_prompt(row, own)
        # Else the job would take it for the rest of the question too.
        if (plain_name(own), plain_name(target)) == ("input", "instruction"):
            del row[own]
        row[target] = prompt

    def copy_answer(self, place: str, row: Row, wanted: Wanted) -> None:
        if wanted.named not in (None, OWN_ANSWER, *wanted.usual.all):
            return  # That column is the reward's own, and no other stands in for it.
        copy = self._copy_for(place, row, wanted, "answer_column", OWN_ANSWER)
        if copy:
            own, target = copy
            row[target] = value_or_none(row, own)

    def copy_response(self, place: str, row: Row) -> None:
        own = self._entry.response_column
        if own:
            row[OWN_RESPONSE] = required_value(f"{self._key}.response_column", place, row, own)
            self._copied[OWN_RESPONSE] = own

    @contextlib.contextmanager
    def naming_own_columns(self) -> Iterator[None]:
        """Has an error about a row name its column as the user's file does."""
        try:
            yield
        except InputError as error:
            message = str(error)
            for target, own in self._copied.items():
                message = message.replace(f"'{target}'", f"'{own}'", 1)
            raise InputError(message) from None

    def _copy_for(
        self, place: str, row: Row, wanted: Wanted, entry_key: str, reserved: str
    ) -> tuple[str, str] | None:
        """Returns the source's column and the job's, if one is to be copied to the other.

        If any source names its own, the job's is the `reserved` one, which no row has.
        """
        if wanted.named == reserved or (wanted.named is None and self._is_named_by_any(entry_key)):
            self._resolved[wanted.key] = reserved
        own = getattr(self._entry, entry_key)
        target = self._resolved.get(wanted.key) or (wanted.named if own else None)
        if target is None:
            return None
        is_taken = target != reserved and (target in row or _has_in_another_spelling(row, target))
        if own:
            required_value(f"{self._key}.{entry_key}", place, row, own)
            if is_taken and plain_name(own) != plain_name(target):
                raise InputError(
                    f"{self._key}.{entry_key}: {place} also has '{target}', which {wanted.key} "
                    "names for all sources. Remove that key, and name the column in each source."
                )
        elif not is_taken:
            own = self._usual_column(place, row, wanted, entry_key)
        if is_taken or own is None:
            return None
        self._copied[target] = own
        return own, target

    def _is_named_by_any(self, entry_key: str) -> bool:
        return any(getattr(entry, entry_key) for entry in self._entries)

    def _usual_column(self, place: str, row: Row, wanted: Wanted, entry_key: str) -> str | None:
        shape = (wanted.key, *row)
        if shape not in self._found:
            try:
                self._found[shape] = find_column(row, wanted.usual)
            except NoColumn as error:
                if wanted.is_required:
                    raise InputError(f"{self._key}.{entry_key}: {place} {error}") from None
                self._found[shape] = None
        return self._found[shape]

    def _read_prompt(self, row: Row, column: str) -> Prompt:
        """Reads a prompt as a job with this prompt column would, before any template."""
        is_alpaca = plain_name(column) == "instruction"
        changes = {"prompt_column": column, "prompt_template": None}
        parts = {"prompt_parts": {"input": "input"} if is_alpaca else {}}
        data = self._job.data.model_copy(update=changes | parts)
        prompt = written_prompt(data, row)
        is_cut = is_chat_column(data) and self._job.algorithm.samples_responses
        return conversation_of(data, row).prompt if is_cut or is_alpaca else prompt


def _has_in_another_spelling(row: Row, column: str) -> bool:
    if "." in column:
        return value_or_none(row, column) is not None
    return plain_name(column) in map(plain_name, row)


def required_value(key: str, place: str, row: Row, column: str, hint: str = "") -> Any:
    """Returns a row's value in a column, or raises an InputError about the job's `key`."""
    try:
        return value_at(row, column)
    except NoColumn as error:
        raise InputError(f"{key}: {place} {error}{hint}") from None
