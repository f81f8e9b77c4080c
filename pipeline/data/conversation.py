"""The prompt of a row, in one of its two forms: a string, or a list of messages."""

import reprlib
from typing import Any

from rollq.pipeline.data.columns import Row, text_of, value_at
from rollq.schemas.sections.data import DataConfig
from rollq.schemas.template import fill

Message = dict[str, Any]
Prompt = str | list[Message]


def check_prompt(prompt: object) -> str | None:
    """What is wrong with a prompt, if anything."""
    if prompt is None or isinstance(prompt, str):
        return None if prompt and prompt.strip() else "is empty. Fill it in or remove the row"
    if not isinstance(prompt, list) or not all(map(_is_message, prompt)):
        return (
            f"is {reprlib.repr(prompt)}. Write a string, or a list of messages of text alone, "
            'such as [{"role": "user", "content": "Hello"}]'
        )
    return None if _without_answer(prompt) else "has no message to answer. Add a user turn"


def prompt_of(data: DataConfig, row: Row) -> Prompt:
    """Of a row that has been checked, with `prompt_column` resolved."""
    prompt: Prompt = value_at(row, str(data.prompt_column)) if data.reads_prompt_column else ""
    if isinstance(prompt, list):
        prompt = list(map(_as_text_message, _without_answer(prompt)))
    if (template := data.prompt_template) is None:
        return prompt

    def filled(own: str) -> str:
        return fill(
            template, lambda name: own if name == "prompt" else text_of(value_at(row, name))
        )

    if isinstance(prompt, str):
        return filled(prompt)
    for message in [message for message in prompt if message["role"] == "user"][-1:]:
        message["content"] = filled(message.get("content", ""))
    return prompt


def as_messages(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def with_system_prompt(messages: list[Message], system_prompt: str | None) -> list[Message]:
    if system_prompt is None or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system_prompt}, *messages]


def as_text(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message['role']}: {message.get('content', '')}" for message in prompt)


def _without_answer(messages: list[Message]) -> list[Message]:
    """Data made for fine-tuning ends on the answer, which the policy must not be shown."""
    while messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    return messages


def _as_text_message(message: Message) -> Message:
    # Parquet gives each message the keys of all others, and templates ask which keys there are.
    message = {key: value for key, value in message.items() if value is not None}
    if isinstance(parts := message.get("content"), list):
        message["content"] = "".join(part["text"] for part in parts)
    return message


def _is_message(message: object) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    if isinstance(content := message.get("content"), list):
        return all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content)
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))
