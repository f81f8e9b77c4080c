"""The two forms of a prompt: a string, or a list of messages."""

import reprlib
from typing import Any

Message = dict[str, Any]
Prompt = str | list[Message]


def check_prompt(prompt: object) -> str | None:
    """What is wrong with a prompt, if anything."""
    if isinstance(prompt, str):
        return None if prompt.strip() else "is empty. Fill it in or remove the row"
    if not isinstance(prompt, list) or not all(map(_is_message, prompt)):
        return (
            f"is {reprlib.repr(prompt)}. Write a string, or a list of messages such as "
            '[{"role": "user", "content": "Hello"}]'
        )
    return None if without_answer(prompt) else "has no message to answer. Add a user turn"


def without_answer(prompt: Prompt) -> Prompt:
    """Data made for fine-tuning ends on the answer, which the policy must not be shown."""
    while isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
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
    return "\n".join(f"{message['role']}: {message.get('content') or ''}" for message in prompt)


def _is_message(message: object) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str) or "tool_calls" in message)
    )
