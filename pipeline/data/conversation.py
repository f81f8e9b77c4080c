"""Makes a row's prompt, which has one of two forms: a string, or a list of messages."""

import reprlib
from typing import Any

from rollq.pipeline.data.columns import Row, text_of, value_at
from rollq.schemas.sections.data import DataConfig
from rollq.schemas.template import fill

Message = dict[str, Any]
Prompt = str | list[Message]


def check_prompt(prompt: object) -> str | None:
    """Returns what is wrong with a prompt, as the rest of a sentence, or None."""
    if prompt is None or isinstance(prompt, str):
        is_empty = prompt is None or not prompt.strip()
        return "is empty. Fill it in or remove the row" if is_empty else None
    if not isinstance(prompt, list) or not all(map(_is_message, prompt)):
        return (
            f"is {reprlib.repr(prompt)}. Write a string, or a list of messages of text alone, "
            'such as [{"role": "user", "content": "Hello"}]'
        )
    if not _without_answer(prompt):
        return "has no message to answer. Add a user turn"
    return None


def prompt_of(data: DataConfig, row: Row) -> Prompt:
    """Returns a row's prompt, after `prompt_template` and before the chat template.

    The row must have been checked, and `data.prompt_column` resolved.
    """
    prompt: Prompt = value_at(row, str(data.prompt_column)) if data.reads_prompt_column else ""
    if isinstance(prompt, list):
        prompt = list(map(_as_text_message, _without_answer(prompt)))
    template = data.prompt_template
    if template is None:
        return prompt
    if isinstance(prompt, str):
        return _fill_template(template, prompt, row)
    user_turns = [message for message in prompt if message["role"] == "user"]
    if user_turns:
        last_turn = user_turns[-1]
        last_turn["content"] = _fill_template(template, last_turn.get("content", ""), row)
    return prompt


def _fill_template(template: str, prompt_text: str, row: Row) -> str:
    def text_for(name: str) -> str:
        return prompt_text if name == "prompt" else text_of(value_at(row, name))

    return fill(template, text_for)


def as_messages(prompt: Prompt) -> list[Message]:
    """Returns a prompt as messages, in which a string is one user turn."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def with_system_prompt(messages: list[Message], system_prompt: str | None) -> list[Message]:
    """Puts the system prompt first, unless the messages have their own."""
    if system_prompt is None or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system_prompt}, *messages]


def as_text(prompt: Prompt) -> str:
    """Returns a prompt as text to read, in which each message follows its role."""
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message['role']}: {message.get('content', '')}" for message in prompt)


def _without_answer(messages: list[Message]) -> list[Message]:
    """Cuts off closing assistant turns.

    Data made for fine-tuning ends on the answer, which the policy must not be shown.
    """
    while messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    return messages


def _as_text_message(message: Message) -> Message:
    """Copies a message without its null keys, and with its content as one string."""
    # Parquet gives each message the keys of all others, and templates ask which keys there are.
    message = {key: value for key, value in message.items() if value is not None}
    parts = message.get("content")
    if isinstance(parts, list):
        message["content"] = "".join(part["text"] for part in parts)
    return message


def _is_message(message: object) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    if content is None:
        return bool(message.get("tool_calls"))
    if isinstance(content, list):
        return all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content)
    return isinstance(content, str)
