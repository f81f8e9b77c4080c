"""Renders messages with a chat template, the same on every worker and every day."""

import datetime
import itertools
from typing import Any

from jinja2 import Environment, TemplateError

from rollq.pipeline.data.turns import Message

# What a template may raise for messages that it does not take.
TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, ArithmeticError)
# A message's text that no template has of its own.
PROBE = "rollq probes the template"
QUESTION = {"role": "user", "content": "Hello"}
RESPONSE = {"role": "assistant", "content": PROBE}
NEXT_QUESTION = {"role": "user", "content": "rollq asks again"}


class ChatTemplate:
    """A tokenizer's chat template, or `text` in its place, with the variables that it is given.

    `date` is the day that it takes for today, as YYYY-MM-DD. With None it reads the clock.
    """

    def __init__(
        self,
        tokenizer: Any,
        date: str | None,
        text: str | None = None,
        variables: dict[str, Any] | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._text = text
        self._variables = dict(variables or {})
        if date:
            # A variable hides transformers' function of the same name.
            self._variables["strftime_now"] = datetime.datetime.fromisoformat(date).strftime
        # A multimodal model's template may take a string for a list of parts, and print nothing.
        self._needs_parts = not self._shows_text(as_parts=False) and self._shows_text(as_parts=True)

    def render(
        self,
        messages: list[Message],
        *,
        add_generation_prompt: bool,
        continue_final_message: bool = False,
        variables: dict[str, Any] | None = None,
    ) -> str:
        """Returns the messages as the text that the model reads, or raises a TEMPLATE_ERROR."""
        ending = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        return self._render(messages, self._needs_parts, variables, **ending)

    def names(self, *, with_tools: bool) -> set[str]:
        """Returns the names that the template's code uses, but for those of attributes."""
        # A model may have another template for prompts with tools.
        source = self._tokenizer.get_chat_template(self._text, [] if with_tools else None)
        tokens = [token for token in Environment().lex(source) if token[1] != "whitespace"]
        return {
            text
            for (_, _, before), (_, kind, text) in itertools.pairwise(tokens)
            if kind == "name" and before != "."
        }

    def after_last_response(self) -> str:
        """Returns what the template puts after a response that ends the conversation."""
        return self._after_response([QUESTION, RESPONSE])

    def between_turns(self) -> str:
        """Returns what the template puts between a response and the user's next message."""
        rest = self._after_response([QUESTION, RESPONSE, NEXT_QUESTION])
        return rest.partition(NEXT_QUESTION["content"])[0]

    def _after_response(self, messages: list[Message]) -> str:
        """Returns the text that follows RESPONSE, which is empty if the template leaves it out."""
        try:
            text = self.render(messages, add_generation_prompt=False)
        except TEMPLATE_ERRORS:
            return ""
        return text.partition(PROBE)[2]

    def _shows_text(self, *, as_parts: bool) -> bool:
        messages = [{"role": "user", "content": PROBE}]
        try:
            return PROBE in self._render(messages, as_parts, add_generation_prompt=True)
        except TEMPLATE_ERRORS:
            return False

    def _render(
        self,
        messages: list[Message],
        as_parts: bool,
        variables: dict[str, Any] | None = None,
        **ending: bool,
    ) -> str:
        # In Jinja's sandbox, and with the messages as values that are never evaluated.
        text = self._tokenizer.apply_chat_template(
            list(map(_with_parts, messages)) if as_parts else messages,
            chat_template=self._text,
            tokenize=False,
            **ending,
            **(self._variables | (variables or {})),
        )
        return str(text)


def _with_parts(message: Message) -> Message:
    if "content" not in message:
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}
