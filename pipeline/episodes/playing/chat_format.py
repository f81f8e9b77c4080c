"""Translates between the bodies of OpenAI's chat completions and an episode's messages."""

import json
import time
from collections.abc import Iterator
from typing import Any

from rollq.pipeline.data.turns import REASONING_KEYS, Message, Unreadable, read_turns
from rollq.pipeline.episodes.call_formats import as_call
from rollq.pipeline.episodes.protocol import Asking, Reply

Body = dict[str, Any]

MODEL = "policy"


class BadRequest(Exception):
    """A request that is answered with the status 400."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


def asking_of(request: Body) -> Asking:
    """Reads a request. Its model and its sampling settings give way to the job's."""
    if request.get("n") not in (None, 1):
        raise BadRequest("n: an episode takes one turn at a time. Leave it at 1.")
    stop = request.get("stop") or []
    stop = [stop] if isinstance(stop, str) else stop
    if not _is_list_of(stop, str) or not all(stop):
        raise BadRequest("stop: give a string, or a list of strings that are not empty.")
    max_tokens = request.get("max_completion_tokens") or request.get("max_tokens")
    if max_tokens is not None and not (type(max_tokens) is int and max_tokens > 0):
        raise BadRequest("max_tokens: give a whole number above 0.")
    tools = request.get("tools") or []
    if not _is_list_of(tools, dict) or not all(map(_is_a_function, tools)):
        raise BadRequest("tools: give a list of functions, each with a name.")
    may_call = request.get("tool_choice") != "none"
    return Asking(_messages_of(request.get("messages")), tools, may_call, max_tokens, stop)


def ignored_in(request: Body) -> list[str]:
    """Names the keys of a request that would constrain its turn, or add to its answer."""
    harmless: dict[str, list[object]] = {
        "tool_choice": [None, "auto", "none"],
        "response_format": [None, {"type": "text"}],
        "logprobs": [None, False],
        "logit_bias": [None, {}],
        "chat_template_kwargs": [None, {}],
    }
    return [key for key, values in harmless.items() if request.get(key) not in values]


def turn_of(reply: Reply, number: int) -> Body:
    """Returns the chat completion with a turn, which has this number in its episode."""
    assert reply.message
    content = reply.message["content"]
    message: Message = {"role": "assistant", "content": content}
    for key in filter(reply.message.get, REASONING_KEYS):
        message["reasoning_content"] = reply.message[key]
    finish_reason = "length" if reply.is_cut_off else "stop"
    calls = [call["function"] for call in reply.message.get("tool_calls", [])]
    if calls:
        finish_reason = "tool_calls"
        message["content"] = content or None
        message["tool_calls"] = [
            {
                # The same on every worker, and of the nine characters that Mistral's template asks.
                "id": f"c{number:04}n{index:03}",
                "type": "function",
                "function": call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)},
            }
            for index, call in enumerate(calls)
        ]
    return {
        "id": f"chatcmpl-{number}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": MODEL,
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": len(reply.ids),
            "total_tokens": reply.prompt_tokens + len(reply.ids),
        },
    }


def chunks_of(completion: Body, *, with_usage: bool) -> Iterator[Body]:
    """Yields a finished completion as the chunks of a stream."""
    (choice,) = completion["choices"]
    head = {key: completion[key] for key in ("id", "created", "model")}
    head["object"] = "chat.completion.chunk"
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        numbered = enumerate(delta["tool_calls"])
        delta["tool_calls"] = [call | {"index": index} for index, call in numbered]
    yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield head | {"choices": [], "usage": completion["usage"]}


def _messages_of(sent: Any) -> list[Message]:
    """Returns messages as a chat template takes them: text as a string, arguments as an object."""
    if not (sent and _is_list_of(sent, dict)):
        raise BadRequest("messages: give a list of at least one message.")
    try:
        messages = read_turns([{**one, "content": one.get("content") or ""} for one in sent])
    except Unreadable:
        raise BadRequest("messages: each needs a role, and only text is supported.") from None
    names: dict[str, str] = {}
    for message in messages:
        if not isinstance(message.get("name", ""), str):
            raise BadRequest("messages: a `name` must be a string.")
        if message["role"] == "developer":
            message["role"] = "system"
        calls = message.pop("tool_calls", None) or []
        if not (_is_list_of(calls, dict) and all(as_call(one.get("function")) for one in calls)):
            raise BadRequest("messages: a tool call needs a name, and a JSON object of arguments.")
        if calls:
            message["tool_calls"] = [one | {"function": as_call(one["function"])} for one in calls]
        names |= {str(call.get("id")): call["function"]["name"] for call in calls}
        answered = str(message.get("tool_call_id"))
        if message["role"] == "tool" and answered in names:
            message.setdefault("name", names[answered])
    return messages


def _is_a_function(tool: Body) -> bool:
    function = tool.get("function")
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(entry, kind) for entry in value)
