"""Reads the turns of a chat, as any known layout writes them, into a chat template's messages."""

import ast
import json
from typing import Any

Message = dict[str, Any]

# Each role of ShareGPT and ms-swift, in lower case, with a chat template's name for it.
ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "bard", "bing", "model", "assistant"), "assistant"),
    "system": "system",
    "tool_response": "tool",
    "function_response": "tool",
}
USUAL_ROLES = ("user", "assistant", "system")
SHAREGPT_ROLES = ROLES | {"observation": "tool"}
# The roles of a turn whose text is a tool call in JSON.
CALL_ROLES = ("tool_call", "function_call")
# The keys under which a message has its reasoning apart from its content.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class Unreadable(ValueError):
    """A value that is not in the form that its column should have."""


def read_turns(turns: object) -> list[Message]:
    """Returns new messages, each with a role, and with its content as one string."""
    if not isinstance(turns, list):
        raise Unreadable
    messages: list[Message] = []
    for turn in turns:
        for message in _messages_of(turn):
            if message["role"] in CALL_ROLES:
                _add_calls(messages, message.get("content"))
            else:
                messages.append(message)
    return messages


def parsed(value: object) -> Any:
    """Returns the list or object in a text, as a CSV cell holds one. Other values stay."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise Unreadable


def without_nulls(value: Any) -> Any:
    """Copies a value without its null keys: Parquet gives each object the keys of all others."""
    if isinstance(value, dict):
        return {key: without_nulls(part) for key, part in value.items() if part is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def calls_in(message: Message) -> list[Any]:
    """Returns the name and arguments of each tool call, with or without OpenAI's wrapper."""
    return [call.get("function", call) for call in message.get("tool_calls") or []]


def _messages_of(turn: object) -> list[Message]:
    """Reads one entry of a chat: a message, or a question with its answer."""
    if isinstance(turn, list) and len(turn) == 2:
        return _exchange(*turn)
    if not isinstance(turn, dict):
        raise Unreadable
    if len(turn) == 2 and turn.get("role") in USUAL_ROLES and isinstance(turn.get("content"), str):
        return [dict(turn)]  # The usual case, and a million rows make it worth being quick.
    message = without_nulls(turn)
    if isinstance(message.get("role"), str):
        message["role"] = ROLES.get(message["role"].strip().lower(), message["role"])
    elif isinstance(message.get("from"), str):
        role = message.pop("from").strip().lower()
        message["role"] = SHAREGPT_ROLES.get(role, role)
        if "value" in message:
            message["content"] = message.pop("value")
    else:
        by_role = {ROLES.get(role, role): text for role, text in message.items()}
        system = (
            [{"role": "system", "content": _as_text(by_role["system"])}]
            if by_role.get("system")
            else []
        )
        return [*system, *_exchange(by_role.get("user"), by_role.get("assistant"))]
    content = message.get("content")
    is_call = message["role"] in CALL_ROLES or (content is None and message.get("tool_calls"))
    if not is_call:
        message["content"] = _as_text(content)
    return [message]


def _exchange(question: object, answer: object) -> list[Message]:
    messages = [{"role": "user", "content": _as_text(question)}]
    if answer is not None:
        messages.append({"role": "assistant", "content": _as_text(answer)})
    return messages


def _as_text(content: object) -> str:
    """Returns a message's text, which may be a list of parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise Unreadable
    texts = [part.get("text") if isinstance(part, dict) else None for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise Unreadable
    return "".join(map(str, texts))


def _add_calls(messages: list[Message], content: object) -> None:
    """Adds tool calls to the assistant's turn that the messages end on, or to a new one."""
    calls = parsed(content)
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise Unreadable
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    tool_calls = messages[-1].setdefault("tool_calls", [])
    tool_calls += [{"type": "function", "function": call} for call in calls]
