"""Keeps what an environment says as text, even where it spells one of the tokenizer's own tokens.

A mark is put inside each such spelling before the chat template sees it, and the text on either
side of a mark is tokenised apart.
"""

import re
from collections.abc import Iterable

from rollq.pipeline.data.tokenizer import Tokenizer
from rollq.pipeline.data.turns import Message
from rollq.schemas.errors import valid_text

# Unicode keeps this code point for a program's own use, and never gives it a character.
MARK = "\ufdd0"


class Verbatim:
    """What marks messages for one tokenizer, and turns the text that they render to into ids."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # A prompt may name a token such as <think> on purpose. A tool's result never does.
        self._in_results = _first_characters_of(tokenizer.added_tokens)
        self._in_others = _first_characters_of(tokenizer.control_tokens)

    def marked(self, messages: Iterable[Message]) -> list[Message]:
        return [self._marked(message) for message in messages]

    def ids(self, before: str, text: str) -> list[int]:
        """Returns the ids of rendered text, which follows `before` or else starts a prompt."""
        first, *others = valid_text(text).split(MARK)
        ids = self._tokenizer.ids_after(valid_text(before), first)
        for piece in others:
            # After the character that it really follows, it would be the token again.
            ids += self._tokenizer.ids_after("\n", piece)
        return ids

    def _marked(self, message: Message) -> Message:
        if message["role"] == "assistant":
            return message
        spellings = self._in_results if message["role"] == "tool" else self._in_others
        marked = dict(message)
        # A result's name is that of a call, which the model may have made up.
        for key in message.keys() & {"content", "name"}:
            marked[key] = spellings.sub(rf"\g<0>{MARK}", message[key].replace(MARK, "\ufffd"))
        return marked


def _first_characters_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Makes a pattern for the first character of each token in a text, even of nested ones."""
    rests: dict[str, list[str]] = {}
    for token in tokens:
        if len(token) > 1:
            rests.setdefault(token[0], []).append(re.escape(token[1:]))
    # Thousands of tokens start with a few characters, and only at those are the rests tried.
    patterns = [f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()]
    return re.compile("|".join(patterns) or "(?!)")
