"""Finds the columns that make up a row's prompt, and names those that look as if they should."""

import functools
import re
import reprlib
from collections.abc import Collection, Iterator

from rollq.pipeline.data.columns import PROMPT, Row, plain_name, text_of, value_or_none
from rollq.pipeline.data.conversation import (
    Conversation,
    as_messages,
    conversation_of,
    is_chat_column,
    written_prompt,
)
from rollq.pipeline.data.prompt_parts import PARTS, is_empty
from rollq.pipeline.data.turns import Unreadable, read_turns
from rollq.schemas.errors import InputError, suggest
from rollq.schemas.sections.data import DataConfig, PromptPart
from rollq.schemas.template import fields_of

MEDIA_COLUMN = re.compile(r"(?:decoded_)?(?:image|img|video|audio)s?(?:_(?:\d+|paths?|urls?))?")
MEDIA_MARKER = re.compile(
    r"<\|?(?:start_of_)?(?:image|img|video|audio|vision)(?:[_ ]\w+)?\|?>|\[IMG\]", re.IGNORECASE
)
# A column with one of these names is usually meant to be read by the model.
PROMPT_LIKE = {
    *PROMPT.all,
    *(name for part in PARTS.values() for name in part.usual_names),
    *("system_message", "chat_history", "user", "user_prompt", "instructions", "functions"),
    *("context", "contexts", "passage", "passages", "document", "documents", "article", "table"),
    *("choices", "options", "starter_code"),
}
KNOWN_ROLES = {"user", "assistant", "system", "developer", "tool", "ipython", "observation"}
IGNORE = "list it in data.ignore_columns"


def without_media_bytes(row: Row) -> Row:
    """Returns a row in which each image or sound is only a note of its size."""

    def stripped(value: object) -> object:
        if isinstance(value, dict):
            return {key: stripped(part) for key, part in value.items()}
        if isinstance(value, list):
            return list(map(stripped, value))
        return f"({len(value)} bytes)" if isinstance(value, bytes) else value

    media = _media_among(tuple(row))
    return row | {name: stripped(row[name]) for name in media} if media else row


class LayoutCheck:
    """A check of each row's prompt, which adds a column to the prompt's parts once a row has it.

    `data` must name its prompt column. The `claimed` columns are read by rewards, and the
    `reserved` ones hold a reference answer or route a row, and so are never a part.
    """

    def __init__(
        self, data: DataConfig, claimed: Collection[str], reserved: Collection[str]
    ) -> None:
        # With the parts that have been found so far.
        self.data = data
        self.notes: dict[str, str] = {}
        used = [data.prompt_column or "", *fields_of(data.prompt_template), *data.ignore_columns]
        used += [*data.prompt_parts.values(), *reserved]
        # The plain names of the columns that need no second look.
        self._settled = {plain_name(name.partition(".")[0]) for name in used}
        self._claimed = set(map(plain_name, claimed))
        self._ignored = set(map(plain_name, data.ignore_columns))
        self._seen_parts: set[PromptPart] = set()

    def check(self, place: str, row: Row) -> Conversation:
        """Checks one row, and returns its conversation."""
        self._check_prompt_column(place, row)
        for column in self._open_columns(row):
            self._take_if_a_part(column, row)
        self._check_parts(place, row)
        conversation = conversation_of(self.data, row)
        if all(message["role"] == "assistant" for message in as_messages(conversation.prompt)):
            raise InputError(
                f"{place}: '{self.data.prompt_column}' has no message to answer. Add a user turn."
            )
        self._check_media(place, row, conversation)
        for column in self._open_columns(row):
            self._note_if_unused(place, column, row, conversation)
        self._note_second_system_prompt(place, conversation)
        self._note_unknown_role(place, conversation)
        return conversation

    def finish(self, columns: Collection[str]) -> None:
        """Refuses a part that no row has, and notes an ignored column that no row has."""
        for column in self.data.ignore_columns:
            if plain_name(column) not in map(plain_name, columns):
                self.notes["ignore_columns"] = (
                    f"data.ignore_columns: no row has '{column}'. {suggest(column, columns)}"
                )
        for part, column in self.data.prompt_parts.items():
            is_there = plain_name(column) in map(plain_name, columns)
            if part not in self._seen_parts and not is_there:
                raise InputError(
                    f"data.prompt_parts.{part}: no row has the column '{column}'. Name one of "
                    f"{', '.join(sorted(columns)[:30])}."
                )

    def _open_columns(self, row: Row) -> Iterator[str]:
        """Yields a row's columns that may belong to its prompt, and are not yet accounted for."""
        for column in _prompt_like_among(tuple(row)):
            if plain_name(column) not in self._settled and not is_empty(row[column]):
                yield column

    def _check_prompt_column(self, place: str, row: Row) -> None:
        data = self.data
        if not data.reads_prompt_column:
            return
        column = str(data.prompt_column)
        value = value_or_none(row, column)
        if value is None or (isinstance(value, str) and not value.strip()):
            raise InputError(f"{place}: '{column}' is empty. Fill it in or remove the row.")
        try:
            prompt = written_prompt(data, row)
        except Unreadable:
            raise InputError(
                f"{place}: '{column}' is {reprlib.repr(value)}. Write a string, or a list of "
                'messages of text alone, such as [{"role": "user", "content": "Hello"}].'
            ) from None
        if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
            self._note_assistant_turn(place, prompt[-1].get("content", ""))

    def _note_assistant_turn(self, place: str, text: str) -> None:
        data = self.data
        if is_chat_column(data) and data.continue_final_message:
            note = (
                f"data.continue_final_message: the last assistant turn in '{data.prompt_column}' "
                "is taken for the answer, and is cut all the same. To continue it, rename the "
                "column to 'prompt'."
            )
        elif not is_chat_column(data) and data.continue_final_message is None:
            note = (
                f"{place}: '{data.prompt_column}' ends on the assistant turn {reprlib.repr(text)}, "
                "which is cut. Set data.continue_final_message=true to have the model continue "
                "it, or to false if it is the answer."
            )
        else:
            return
        self.notes.setdefault("assistant_turn", note)

    def _take_if_a_part(self, column: str, row: Row) -> None:
        """Makes a column a part of the prompt, if its name and this row's value fit one."""
        data = self.data
        name = plain_name(column)
        for part, kind in PARTS.items():
            if name not in kind.usual_names or part in data.prompt_parts:
                continue
            # Only in Alpaca's layout is `input` the rest of the question.
            if part == "input" and plain_name(data.prompt_column or "") != "instruction":
                continue
            try:
                kind.read(row[column])
            except Unreadable:
                continue
            self.data = data.model_copy(
                update={"prompt_parts": {**data.prompt_parts, part: column}}
            )
            self._settled.add(name)

    def _check_parts(self, place: str, row: Row) -> None:
        for part, column in self.data.prompt_parts.items():
            value = value_or_none(row, column)
            if is_empty(value):
                continue
            self._seen_parts.add(part)
            try:
                PARTS[part].read(value)
            except Unreadable:
                raise InputError(
                    f"{place}: '{column}' is {reprlib.repr(value)}. Write {PARTS[part].form}, or "
                    f"if the column is no part of the prompt {IGNORE}."
                ) from None

    def _check_media(self, place: str, row: Row, conversation: Conversation) -> None:
        # A message may have its own.
        holders = [row, *conversation.messages]
        media = [(name, one[name]) for one in holders for name in _media_among(tuple(one))]
        for column, value in media:
            if is_empty(value) or plain_name(column) in self._ignored:
                continue
            marker = MEDIA_MARKER.search(conversation.text)
            if marker:
                raise InputError(
                    f"{place}: the prompt refers to '{column}' with {marker[0]}, but rollq trains "
                    f"on text alone. Remove such rows, or to train on their text {IGNORE}."
                )
            self.notes.setdefault(
                f"unused_{plain_name(column)}",
                f"{place}: the column '{column}' is not used, as rollq trains on text alone. If "
                f"the text is enough, {IGNORE}.",
            )

    def _note_if_unused(
        self, place: str, column: str, row: Row, conversation: Conversation
    ) -> None:
        name = plain_name(column)
        prompt_text = " ".join(conversation.text.split())
        is_in_prompt = all(" ".join(text.split()) in prompt_text for text in _texts_in(row[column]))
        if is_in_prompt or name in self._claimed:
            return
        self._settled.add(name)
        self.notes[f"unused_{name}"] = (
            f"{place}: the column '{column}' looks like part of the prompt, and is not used. Put "
            f"{{{column}}} in data.prompt_template, or {IGNORE}."
        )

    def _note_second_system_prompt(self, place: str, conversation: Conversation) -> None:
        given = [one["content"] for one in conversation.earlier[:1] if one["role"] == "system"]
        if given and self.data.system_prompt not in (None, given[0]):
            self.notes.setdefault(
                "system_prompt_replaced",
                f"{place}: the row's own system prompt takes the place of data.system_prompt. To "
                "use that, list the row's column in data.ignore_columns.",
            )
        if given and given[0] != conversation.messages[0].get("content"):
            column = self.data.prompt_parts.get("system") or self.data.prompt_parts["history"]
            self.notes.setdefault(
                "second_system_prompt",
                f"{place}: the system prompt in '{column}' is not used, as the messages have "
                "their own. Remove one.",
            )

    def _note_unknown_role(self, place: str, conversation: Conversation) -> None:
        role = conversation.messages[-1]["role"]
        if role not in KNOWN_ROLES:
            self.notes.setdefault(
                "unknown_role",
                f"{place}: the prompt ends on a turn of '{role}', which the model is shown. If "
                "that is the answer, name its role 'assistant'.",
            )


@functools.lru_cache(maxsize=4096)
def _media_among(columns: tuple[str, ...]) -> list[str]:
    return [column for column in columns if MEDIA_COLUMN.fullmatch(plain_name(column))]


@functools.lru_cache(maxsize=4096)
def _prompt_like_among(columns: tuple[str, ...]) -> list[str]:
    return [column for column in columns if plain_name(column) in PROMPT_LIKE]


def _texts_in(value: object) -> list[str]:
    """Lists the pieces of text that a value would add to a prompt."""
    if not isinstance(value, list):
        return [text_of(value)]
    try:
        messages = read_turns(value)
    except Unreadable:
        return list(map(text_of, value))
    return [message.get("content", "") for message in messages if message["role"] != "assistant"]
