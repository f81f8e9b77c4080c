"""Turns prompts into the policy's token ids, and its responses into text."""

import functools
import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from rollq.pipeline.data.chat_template import TEMPLATE_ERRORS, ChatTemplate
from rollq.pipeline.data.conversation import Conversation, with_system_prompt
from rollq.pipeline.data.turns import Message
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job

# The room that the context must leave for a prompt, when the job sets no limit.
MIN_PROMPT_TOKENS = 2
# So many characters of a text are enough to tokenise what follows it.
LEAD_IN = 256
MEDIA_TOKEN_NAMES = ("image_token", "audio_token", "video_token")


def load_tokenizer(folder: Path, **options: Any) -> Any:
    """Loads transformers' tokenizer from a model's folder, the same on every worker.

    Where vLLM is installed, a Mistral model would get Mistral's own, which has no chat template.
    """
    return AutoTokenizer.from_pretrained(
        folder, trust_remote_code=False, mistral_format=False, **options
    )


class Tokenizer:
    """The policy's tokenizer, with the job's chat template and limit on a prompt's length.

    `section` is the job's section whose `max_new_tokens` an error should name.
    """

    def __init__(self, job: Job, model_folder: Path, section: str = "generate") -> None:
        self._data = data = job.data
        self._tokenizer = load_tokenizer(model_folder)
        config = AutoConfig.from_pretrained(model_folder).get_text_config()
        self._template: ChatTemplate | None = None
        if data.chat_template or self._tokenizer.chat_template:
            tools = job.environment.tool_schemas if job.environment else []
            variables: dict[str, Any] = {"tools": tools} if tools else {}
            variables |= data.chat_template_kwargs
            self._template = ChatTemplate(
                self._tokenizer, data.template_date, data.chat_template, variables
            )
        if data.prompt_format == "auto":
            self.is_chat = self._template is not None
        else:
            self.is_chat = data.prompt_format == "chat"
        # The ids below this have a row in the model's embedding.
        self._embedding_rows: int = config.vocab_size
        self.context: int | None = getattr(config, "max_position_embeddings", None)
        # The most tokens that a prompt may have.
        self.limit = _prompt_limit(job, self.context, section)
        eos_ids = [self._tokenizer.eos_token_id, *_listed_eos_ids(model_folder, config)]
        self.eos_ids = frozenset(eos_id for eos_id in eos_ids if eos_id is not None)

    def encode(self, conversation: Conversation) -> tuple[list[int], bool]:
        """Returns a prompt's ids, and whether it was cut to the length limit."""
        return self.encode_text(self.render(conversation))

    def encode_text(self, rendered: str) -> tuple[list[int], bool]:
        """Does what `encode` does, for a prompt that has been rendered."""
        (ids,) = self.uncut_ids([rendered])
        if not ids:
            raise InputError(
                "model: its tokenizer turns a prompt into no tokens. Check that the model's "
                "folder has the tokenizer's files."
            )
        self._check_for_embeddings(ids)
        kept = self.cut(ids, self.limit or len(ids))
        return kept, len(kept) < len(ids)

    def cut(self, ids: list[int], limit: int) -> list[int]:
        """Cuts a prompt to so many tokens, at the place that the job says."""
        if len(ids) <= limit:
            return ids
        if self._data.overlong_prompts == "cut_middle":
            kept_at_start = limit // 2
        elif ids[0] == self._tokenizer.bos_token_id:
            kept_at_start = 1
        else:
            kept_at_start = 0
        kept_at_end = limit - kept_at_start
        return ids[:kept_at_start] + ids[len(ids) - kept_at_end :]

    def shared_start(self, first: str, second: str) -> str:
        """Returns the start that two texts have in common, as far as it is of whole tokens."""
        if second.startswith(first):
            return first
        characters = len(os.path.commonprefix([first, second]))  # noqa: RUF071
        near = slice(max(0, characters - LEAD_IN), characters + LEAD_IN)
        first_ids, second_ids = self.ids_of(first[near]), self.ids_of(second[near])
        pairs = itertools.zip_longest(first_ids, second_ids)
        tokens = next(place for place, (one, other) in enumerate(pairs) if one != other)
        return first[: near.stop].removesuffix(self.text_of(first_ids[tokens:]))[:characters]

    def uncut_ids(self, texts: list[str]) -> list[list[int]]:
        """Returns the ids of rendered texts, however long they are."""
        # A chat template writes the BOS if the model wants one, so the tokenizer must not.
        rows = self._tokenizer(texts, add_special_tokens=not self.is_chat, verbose=False)
        return list(rows["input_ids"])

    def ids_after(self, before: str, text: str) -> list[int]:
        """Returns the ids of a text that follows another, whose own ids are settled.

        Alone, a text may get a space put before it. After the other, it may merge with that.
        """
        lead_in = self.ids_of(before[-LEAD_IN:])
        both = self.ids_of(before[-LEAD_IN:] + text)
        ids = both[len(lead_in) :] if both[: len(lead_in)] == lead_in else self.ids_of(text)
        self._check_for_embeddings(ids)
        return ids

    @functools.cached_property
    def eos_texts(self) -> list[str]:
        """The text of each token that ends a response."""
        return [text for text in (self.text_of([eos]) for eos in sorted(self.eos_ids)) if text]

    @functools.cached_property
    def eos_pattern(self) -> str:
        """A regular expression for any of `eos_texts`. With none, it matches nothing."""
        return "|".join(map(re.escape, self.eos_texts)) or "(?!)"

    @functools.cached_property
    def end_of_turn(self) -> str:
        """The text of the token with which the model is to end a response."""
        between_turns = self._template.between_turns() if self.is_chat and self._template else ""
        in_template = [text for text in self.eos_texts if between_turns.lstrip().startswith(text)]
        return next(iter(in_template), self._tokenizer.eos_token or "")

    def decode(self, response_ids: list[int]) -> str:
        """Returns a response's text, without the closing EOS.

        Other special tokens stay, as rewards may look for them.
        """
        if response_ids and response_ids[-1] in self.eos_ids:
            response_ids = response_ids[:-1]
        return self.text_of(response_ids)

    def text_of(self, ids: list[int]) -> str:
        """Returns the text of some ids, with every special token."""
        text = self._tokenizer.decode(
            ids, skip_special_tokens=False, clean_up_tokenization_spaces=False
        )
        return str(text)

    def round_trip(self, text: str) -> str:
        """Returns what is left of a text once it has been turned into ids and back."""
        return self.text_of(self.ids_of(text))

    def ids_of(self, text: str) -> list[int]:
        """Returns the ids of a text alone, with no BOS."""
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    @functools.cached_property
    def added_tokens(self) -> dict[str, int]:
        """The ids of the tokens that are matched whole in a text, but for runs of whitespace."""
        added = self._tokenizer.get_added_vocab()
        return {token: index for token, index in added.items() if token.strip()}

    @property
    def control_tokens(self) -> set[str]:
        """The added tokens that give a chat its structure, such as those that end a turn."""
        added = self._tokenizer.added_tokens_decoder.values()
        return {token.content for token in added if token.special} | set(self.eos_texts)

    @property
    def response_template(self) -> dict[str, Any] | None:
        """How the model writes its reasoning and its tool calls, if its tokenizer says."""
        return getattr(self._tokenizer, "response_template", None)

    def parse_response(self, text: str, template: dict[str, Any], **context: Any) -> Message:
        """Reads a response with transformers' parser, which takes a `prefix` and `tools`."""
        return dict(self._tokenizer.parse_response(text, template, **context))

    def missing_eos(self) -> int | None:
        """Returns the added token that ends the chat template's turns, if they have no EOS."""
        if not (self.is_chat and self._template):
            return None
        between_turns = self._template.between_turns()
        # Then a token before the EOS, such as </answer>, is a part of the response.
        if self.eos_ids.intersection(self.ids_of(between_turns)):
            return None
        # A token in only one of the two places is something else, such as a <think> that
        # opens the next response, or the <|end|> that also ends gpt-oss's reasoning.
        endings = [between_turns.lstrip(), self._template.after_last_response().lstrip()]
        matches = [
            token
            for token in self.added_tokens
            if all(ending.startswith(token) for ending in endings)
        ]
        return self.added_tokens[max(matches, key=len)] if matches else None

    def tokens_without_embedding(self) -> list[str]:
        """Returns the tokenizer's tokens that the model can neither read nor write."""
        vocabulary = self._tokenizer.get_vocab()
        beyond = sorted(index for index in vocabulary.values() if index >= self._embedding_rows)
        return [self.text_of([index]) for index in beyond]

    @property
    def media_tokens(self) -> set[str]:
        """The tokens that stand for an image, a sound or a video."""
        named = self._tokenizer.special_tokens_map
        return {named[name] for name in MEDIA_TOKEN_NAMES if name in named}

    @property
    def special_tokens(self) -> list[str]:
        return list(self._tokenizer.all_special_tokens)

    def template_names(self, *, with_tools: bool) -> set[str]:
        """Returns the names that the chat template uses, among which are its variables."""
        return self._template.names(with_tools=with_tools) if self._template else set()

    def render(self, conversation: Conversation) -> str:
        """Returns the text that the model continues: the prompt, in the chat template if any."""
        data = self._data
        prompt = conversation.prompt
        if not self.is_chat and isinstance(prompt, str) and data.system_prompt is None:
            return prompt
        if not (self.is_chat and self._template):
            if self._template:
                fix = "Set it to chat."
            else:
                fix = "This model has none: use plain strings, or set data.chat_template."
            raise InputError(
                "data.prompt_format: `chat`, a system prompt and prompts that are lists of "
                f"messages all need a chat template. {fix}"
            )
        is_started = conversation.messages[-1]["role"] == "assistant"
        return self.render_chat(
            conversation.messages,
            conversation.variables,
            opens_turn=not is_started,
            continues_turn=is_started,
        )

    def render_chat(
        self,
        messages: list[Message],
        variables: dict[str, Any],
        *,
        opens_turn: bool,
        continues_turn: bool = False,
    ) -> str:
        """Returns messages in the chat template, with a new turn opened or the last left open."""
        if not self._template:
            raise InputError(
                "data.prompt_format: `chat` needs a chat template, and this model has none. Set it "
                "to plain, or set data.chat_template."
            )
        try:
            return self._template.render(
                with_system_prompt(messages, self._data.system_prompt),
                add_generation_prompt=opens_turn,
                continue_final_message=continues_turn,
                variables=variables,
            )
        except TEMPLATE_ERRORS as error:
            raise InputError(
                f"data: the chat template refuses a prompt: {error}. Change its roles, "
                "data.system_prompt, data.chat_template or data.chat_template_kwargs."
            ) from None

    def _check_for_embeddings(self, ids: list[int]) -> None:
        if max(ids, default=0) >= self._embedding_rows:
            raise InputError(
                f"model: its embedding has no row for the token {self.text_of([max(ids)])!r}. "
                "Call resize_token_embeddings(len(tokenizer)) on the model and save it again, or "
                "take the token out of the prompts."
            )


def _listed_eos_ids(model_folder: Path, config: Any) -> list[int | None]:
    """Returns the EOS ids of the model's generation settings, or else of its configuration."""
    file = model_folder / "generation_config.json"
    generation = json.loads(file.read_bytes()) if file.exists() else {}
    listed = generation.get("eos_token_id", getattr(config, "eos_token_id", None))
    return listed if isinstance(listed, list) else [listed]


def _prompt_limit(job: Job, context: int | None, section: str) -> int | None:
    """Returns the job's limit on a prompt's tokens, or else what a response leaves of `context`."""
    limit = job.data.max_prompt_tokens
    new_tokens = job.generate.max_new_tokens
    if context is None:
        return limit
    if not job.algorithm.samples_responses:
        # Each row's own response is known, and is fitted in with its prompt.
        return min(limit or context, context - 1)
    if (limit or MIN_PROMPT_TOKENS) + new_tokens > context:
        keys = f"{section}.max_new_tokens"
        if limit:
            keys += " and data.max_prompt_tokens"
        raise InputError(
            f"{keys}: prompt and response must fit the model's context of {context} tokens "
            "together. Choose less."
        )
    return limit or context - new_tokens
