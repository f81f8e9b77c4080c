"""Reads a row as a demonstration: a chat, and which of its turns `sft` trains on."""

import contextlib
import functools
import re
from typing import Any, NamedTuple

from rollq.pipeline.data.columns import (
    OWN_RESPONSE,
    RESPONSE,
    Ambiguous,
    NoColumn,
    Row,
    find_column,
    text_of,
    value_at,
)
from rollq.pipeline.data.conversation import (
    Conversation,
    as_messages,
    conversation_of,
    written_prompt,
)
from rollq.pipeline.data.prompt_parts import is_empty
from rollq.pipeline.data.turns import Message, Unreadable, parsed, read_turns
from rollq.schemas.job import Job
from rollq.schemas.sections.data import DataConfig


class NoResponse(ValueError):
    """A row has nothing to train on. The message is the rest of a sentence about its place."""


class Demonstration(NamedTuple):
    """A row's whole chat, as the chat template gets it."""

    # What the row's prompt columns give, without any closing turns of the assistant.
    conversation: Conversation
    messages: list[Message]
    # The places in `messages` of the turns to train on, in order.
    trained: list[int]
    # The column that those are from, unless they are the chat's own.
    column: str | None

    def before(self, place: int) -> Conversation:
        """Returns all that comes before a turn."""
        if isinstance(self.conversation.prompt, str) and place == len(self.conversation.messages):
            return self.conversation
        return Conversation(self.messages[:place], variables=self.conversation.variables)


def prompt_of(job: Job, row: Row, response: int = 0) -> Conversation:
    """Returns what the model reads of a row before its first response, or with -1 its last."""
    if job.algorithm.samples_responses:
        return conversation_of(job.data, row)
    demonstration = demonstration_of(job, row)
    return demonstration.before(demonstration.trained[response])


def demonstration_of(job: Job, row: Row) -> Demonstration:
    """Reads a row whose prompt has been checked, or raises NoResponse.

    With a response column only that is trained on, and else every assistant turn of the chat.
    """
    data = job.data
    written = as_messages(written_prompt(data, row))
    column = (
        OWN_RESPONSE if OWN_RESPONSE in row else getattr(job.algorithm, "response_column", None)
    )
    if column is None and written[-1]["role"] != "assistant":
        column = _usual_column(tuple(row), is_needed=not any(map(_is_trained, written)))
    if column is None:
        return _of_chat(data, row)
    response = _response_in(row, column)
    if response[0]["role"] != "assistant":
        # It is the whole chat, of which the prompt column has the start.
        return _of_chat(data.model_copy(update={"prompt_column": column}), row | {column: response})
    conversation = conversation_of(data, row)
    return _training_from(len(conversation.messages), conversation, response, column)


def _of_chat(data: DataConfig, row: Row) -> Demonstration:
    conversation = conversation_of(data, row)
    closing = as_messages(written_prompt(data, row))[len(as_messages(conversation.prompt)) :]
    return _training_from(1, conversation, closing, column=None)


def _training_from(
    first: int, conversation: Conversation, closing: list[Message], column: str | None
) -> Demonstration:
    """Makes the demonstration that trains on the assistant's turns from a place on."""
    messages = list(map(_as_templates_take_it, [*conversation.messages, *closing]))
    trained = [place for place in range(first, len(messages)) if _is_trained(messages[place])]
    if not trained:
        raise NoResponse("has no assistant turn with text or a tool call. Add one, or remove it.")
    return Demonstration(conversation, messages, trained, column)


@functools.lru_cache(maxsize=4096)
def _usual_column(columns: tuple[str, ...], *, is_needed: bool) -> str | None:
    try:
        return find_column(dict.fromkeys(columns), RESPONSE)
    except Ambiguous as error:
        raise NoResponse(str(error)) from None
    except NoColumn as error:
        if is_needed:
            raise NoResponse(f"has no assistant turn, and it {error}") from None
    return None


def _response_in(row: Row, column: str) -> list[Message]:
    try:
        value = value_at(row, column)
    except NoColumn as error:
        raise NoResponse(str(error)) from None
    if value is None or value == [] or (value not in ("[]", "{}") and is_empty(value)):
        raise NoResponse(f"has nothing in '{column}'. Fill it in, or remove the row.")
    # A table's cell holds messages as text.
    if isinstance(value, str) and re.match(r"\s*\[\s*\{\s*['\"](role|from|content)['\"]", value):
        with contextlib.suppress(Unreadable):
            value = read_turns(parsed(value))
    if not isinstance(value, list | dict):
        return [{"role": "assistant", "content": text_of(value)}]
    try:
        return read_turns(value if isinstance(value, list) else [value])
    except Unreadable:
        raise NoResponse(
            f"has neither text nor messages in '{column}'. Write a string, or a list such as "
            '[{"role": "assistant", "content": "Hello"}].'
        ) from None


def _is_trained(message: Message) -> bool:
    has_content = bool((message.get("content") or "").strip() or message.get("tool_calls"))
    # OpenAI's and ms-swift's marks for a turn that is only context.
    is_masked = message.get("weight") == 0 or message.get("loss") is False
    return message["role"] == "assistant" and has_content and not is_masked


def _as_templates_take_it(message: Message) -> Message:
    """Gives each tool call its arguments as an object. A template would quote OpenAI's text."""

    def with_object(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return {**call, "function": with_object(call["function"])}
        with contextlib.suppress(Unreadable, KeyError):
            return {**call, "arguments": parsed(call["arguments"])}
        return call

    if not message.get("tool_calls"):
        return message
    calls = list(map(with_object, message["tool_calls"]))
    return {**message, "content": message.get("content") or "", "tool_calls": calls}
