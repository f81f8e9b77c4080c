"""Turns a demonstration into token ids, with each trained turn as the model would have written it.

A turn follows the very text that it would have been sampled after. Mostly that continues the turn
before it. Where the chat template rewrites earlier turns, as Qwen3's drops their reasoning, a new
segment starts.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from rollq.pipeline.data.columns import Row
from rollq.pipeline.data.demonstration import Demonstration, demonstration_of
from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.data.turns import REASONING_KEYS, Message
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job


@dataclass
class Segment:
    """A prompt, and all that follows it up to the end of a trained turn."""

    prompt_ids: list[int]
    prompt_truncated: bool
    response_ids: list[int] = field(default_factory=list)
    # For each of those, whether the assistant wrote it.
    action_mask: list[bool] = field(default_factory=list)
    response_truncated: bool = False
    # The key of a trained turn whose text the chat template leaves out, if there is one.
    lost_key: str | None = None

    def cut_to_fit(self, most_tokens: int, tokenizer: Tokenizer) -> None:
        """Cuts the response to a limit, and both to the context, of which each may keep half."""
        context = tokenizer.context
        response_tokens = min(most_tokens, len(self.response_ids))
        if context:
            prompt_tokens = max(context - response_tokens, context // 2)
            self.prompt_truncated |= len(self.prompt_ids) > prompt_tokens
            self.prompt_ids = tokenizer.cut(self.prompt_ids, prompt_tokens)
            response_tokens = min(response_tokens, context - len(self.prompt_ids))
        self.response_truncated = len(self.response_ids) > response_tokens
        del self.response_ids[response_tokens:]
        del self.action_mask[response_tokens:]


def segments_of(job: Job, row: Row, place: str, tokenizer: Tokenizer) -> list[Segment]:
    """Returns a row's segments, which have each trained turn once, and are not yet cut to fit."""
    try:
        return _segments(demonstration_of(job, row), tokenizer)
    except InputError as error:
        raise InputError(f"{error} The row is that of {place}.") from None


def _segments(demonstration: Demonstration, tokenizer: Tokenizer) -> list[Segment]:
    segments: list[Segment] = []
    text = ""
    for place in demonstration.trained:
        before, turn = texts_of_turn(demonstration, place, tokenizer)
        pieces = [(turn, True)]
        if segments and before.startswith(text):
            pieces.insert(0, (before.removeprefix(text), False))
        else:
            segments.append(Segment(*tokenizer.encode_text(before)))
            text = before
        for piece, is_action in pieces:
            ids = tokenizer.ids_after(text, piece)
            segments[-1].response_ids += ids
            segments[-1].action_mask += [is_action] * len(ids)
            text += piece
        segments[-1].lost_key = segments[-1].lost_key or _lost_key(
            demonstration.messages[place], turn
        )
    return segments


def texts_of_turn(
    demonstration: Demonstration, place: int, tokenizer: Tokenizer
) -> tuple[str, str]:
    """Returns the text before a turn, and the turn's own up to the token that ends it."""
    messages = demonstration.messages
    message = messages[place]
    content = message.get("content", "")
    if not tokenizer.is_chat:
        if len(messages) > place + 1 or message.get("tool_calls"):
            raise InputError(
                "data.prompt_format: several turns and tool calls need a chat template. Set it to "
                "chat, with data.chat_template if the model has none."
            )
        return tokenizer.render(demonstration.conversation), content + tokenizer.end_of_turn

    variables = demonstration.conversation.variables
    before = tokenizer.render_chat(messages[:place], variables, opens_turn=True)
    whole = tokenizer.render_chat(messages[: place + 1], variables, opens_turn=False)
    shared = tokenizer.shared_start(before, whole)
    turn = whole.removeprefix(shared)
    if message.get("tool_calls"):
        _check_calls(message, turn)
    # The prompt may have opened the turn, as with <think>.
    elif not _has_words_of(content, whole[-len(turn) - len(content) :]):
        # The template drops a part of the turn, as DeepSeek-R1's does its reasoning.
        opening = before.removeprefix(shared)
        return before, content.removeprefix(opening) + tokenizer.end_of_turn

    return shared, _up_to_its_end(turn, messages[: place + 1], variables, tokenizer)


def _up_to_its_end(
    turn: str, messages: list[Message], variables: dict[str, Any], tokenizer: Tokenizer
) -> str:
    """Cuts the last message's text after the token that would stop sampling, or adds that."""
    message = messages[-1]
    ending = re.compile(tokenizer.eos_pattern)
    ends = list(ending.finditer(turn))[len(ending.findall(message.get("content", ""))) :]
    if ends:
        return turn[: ends[0].end()]
    # In GLM's template, the token that stops sampling is the one that opens the next turn.
    following = {"role": "tool" if message.get("tool_calls") else "user", "content": "Go on."}
    longer = tokenizer.render_chat([*messages, following], variables, opens_turn=False)
    openers = ending.findall(longer)
    return turn.rstrip() + (openers[-1] if openers else tokenizer.end_of_turn)


def _lost_key(message: Message, turn: str) -> str | None:
    lost = (key for key in REASONING_KEYS if not _has_words_of(str(message.get(key, "")), turn))
    return next(lost, None)


def _has_words_of(content: str, text: str) -> bool:
    """Tells whether a text has all of a turn's content, whatever the template did to its spaces."""
    return "".join(content.split()) in "".join(text.split())


def _check_calls(message: Message, turn: str) -> None:
    names = [str(call.get("function", call).get("name", "")) for call in message["tool_calls"]]
    if not all(name in turn for name in names):
        raise InputError(
            "data.chat_template: the chat template leaves out tool calls, so they cannot be "
            "trained on. Set it to one that writes them."
        )
