"""Reads tool calls in the formats that most models write, for those with no response template."""

import json
import re
from typing import Any

Tools = list[dict[str, Any]]
Call = dict[str, Any]

OPENING_TAG = "<tool_call>"
TAGGED = re.compile(r"\n?<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
# Qwen3.5 and Qwen3-Coder.
FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
# GLM.
NAME_FIRST = re.compile(r"([\w.-]+)\s*(<arg_key>.*)?", re.DOTALL)
KEY_AND_VALUE = re.compile(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
# Llama 3 may put this before a call, which is then the whole turn.
PYTHON_TAG = "<|python_tag|>"


def split_calls(text: str, tools: Tools) -> tuple[str, list[Call]]:
    """Returns a turn's text without its valid calls, and those."""
    whole = _from_json(text.strip().removeprefix(PYTHON_TAG))
    if whole and _parameters_of(whole["name"], tools) is not None:
        return "", [whole]
    calls = []

    def take(found: re.Match[str]) -> str:
        call = _from_json(found[1]) or _from_tags(found[1].strip(), tools)
        if call is None:
            return found[0]
        calls.append(call)
        return ""

    return TAGGED.sub(take, text), calls


def as_call(value: object) -> Call | None:
    """Returns a call with a name and an object of arguments, or None if the value is no such."""
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = _json_or_text(arguments)
    return {"name": value["name"], "arguments": arguments} if isinstance(arguments, dict) else None


def _from_json(text: str) -> Call | None:
    return as_call(_json_or_text(text))


def _from_tags(text: str, tools: Tools) -> Call | None:
    """Reads a call whose values are bare text, which only the tool's schema can give a type."""
    for whole, each in ((FUNCTION, PARAMETER), (NAME_FIRST, KEY_AND_VALUE)):
        found = whole.fullmatch(text)
        if not found or each.sub("", found[2] or "").strip():
            continue
        parameters = _parameters_of(found[1], tools) or {}
        pairs = each.findall(found[2] or "")
        arguments = {key: _typed(value, parameters.get(key, {})) for key, value in pairs}
        return {"name": found[1], "arguments": arguments}
    return None


def _typed(text: str, schema: dict[str, Any]) -> object:
    declared = schema.get("type", [])
    types = [declared] if isinstance(declared, str) else declared
    if "string" in types:
        return text
    # The templates print a boolean as Python does.
    return _json_or_text(text.lower() if "boolean" in types else text)


def _parameters_of(name: str, tools: Tools) -> dict[str, Any] | None:
    """Returns the schema of each parameter of a tool, or None if there is no such tool."""
    for tool in tools:
        function = tool.get("function", tool)
        if function.get("name") == name:
            return dict((function.get("parameters") or {}).get("properties") or {})
    return None


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
