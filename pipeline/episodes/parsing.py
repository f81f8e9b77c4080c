"""Turns the text of a sampled turn into a message, with its reasoning and its valid tool calls."""

import re
from typing import Any, NamedTuple

from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.data.turns import Message
from rollq.pipeline.episodes.call_formats import OPENING_TAG, Call, Tools, as_call, split_calls
from rollq.schemas.errors import InputError
from rollq.schemas.sections.environment import EnvironmentConfig

THINK = "<think>"
END_OF_THINKING = "</think>"


class Parsed(NamedTuple):
    """A turn as a message, and whether it has a tool call that could not be read."""

    message: Message
    has_invalid_call: bool = False


class TurnParser:
    """The parser of one policy: its response template if it has one, else the common formats."""

    def __init__(self, environment: EnvironmentConfig, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._template = environment.response_template or tokenizer.response_template
        self._shows_reasoning = _shows_reasoning(tokenizer)

    @property
    def has_template(self) -> bool:
        return self._template is not None

    def parse(self, prompt: str, ids: list[int], tools: Tools, *, is_cut_off: bool) -> Parsed:
        """Reads the turn that follows a prompt. One that was cut off makes no call."""
        text = self._tokenizer.decode(ids)
        if is_cut_off:
            return Parsed({"role": "assistant", "content": text})
        if not self._template:
            return self._by_common_formats(prompt, text, tools)
        try:
            return self._by_template(prompt, self._tokenizer.text_of(ids), tools, self._template)
        except (ValueError, LookupError, TypeError, RecursionError):
            return Parsed({"role": "assistant", "content": text}, has_invalid_call=bool(tools))

    def _by_template(
        self, prompt: str, text: str, tools: Tools, template: dict[str, Any]
    ) -> Parsed:
        fields = self._tokenizer.parse_response(text, template, prefix=prompt, tools=tools or None)
        written = fields.pop("tool_calls", None) or []
        written = written if isinstance(written, list) else [written]
        calls = [
            as_call(one.get("function", one) if isinstance(one, dict) else one) for one in written
        ]
        # transformers takes a call that is never closed, and does not look at its shape.
        if None in calls or (calls and not (tools and _is_closed(text, template))):
            raise ValueError
        content = str(fields.pop("content", None) or "")
        for ending in self._tokenizer.eos_texts:
            content = content.removesuffix(ending)
        others = {key: value for key, value in fields.items() if value}
        return Parsed(_message(content, list(filter(None, calls)), **others))

    def _by_common_formats(self, prompt: str, text: str, tools: Tools) -> Parsed:
        thinking, end, answer = text.rpartition(END_OF_THINKING)
        is_still_thinking = not end and (
            text.lstrip().startswith(THINK) or prompt.rstrip().endswith(THINK)
        )
        if is_still_thinking:
            return Parsed(_message(text, []))
        content, calls = split_calls(answer, tools) if tools else (answer, [])
        has_invalid_call = bool(tools) and OPENING_TAG in content
        if not (end and self._shows_reasoning):
            return Parsed(_message(thinking + end + content, calls), has_invalid_call)
        reasoning = thinking.strip().removeprefix(THINK).strip()
        others = {"reasoning_content": reasoning} if reasoning else {}
        return Parsed(_message(content.lstrip("\n"), calls, **others), has_invalid_call)


def _message(content: str, calls: list[Call], /, **others: Any) -> Message:
    message = {**others, "role": "assistant", "content": content}
    if calls:
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return message


def _is_closed(text: str, template: dict[str, Any]) -> bool:
    """Tells whether the last tool call that a text opens is closed as its template says."""
    field = template["fields"]["tool_calls"]
    opening = _delimiter(field, "open")
    closing = _delimiter(field, "close")
    if not (opening and closing):
        return True
    start = max((found.end() for found in opening.finditer(text)), default=0)
    return closing.search(text, start) is not None


def _delimiter(field: dict[str, Any], side: str) -> re.Pattern[str] | None:
    literals = field.get(side) or []
    literals = [literals] if isinstance(literals, str) else literals
    pattern = field.get(f"{side}_pattern") or "|".join(map(re.escape, literals))
    return re.compile(pattern, re.DOTALL) if pattern else None


def _shows_reasoning(tokenizer: Tokenizer) -> bool:
    """Tells whether the chat template takes a turn's reasoning apart from its content."""
    reasoning = "rollq probes the reasoning"
    messages = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "Hello", "reasoning_content": reasoning},
    ]
    try:
        return reasoning in tokenizer.render_chat(messages, {}, opens_turn=False)
    except InputError:
        return False
