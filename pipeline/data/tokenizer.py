"""Turns prompts into the policy's token ids, and its responses into text."""

import json
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoConfig, AutoTokenizer

from rollq.pipeline.data.conversation import Prompt, as_messages, with_system_prompt
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job

# The room that the context must leave for a prompt, when the job sets no limit.
MIN_PROMPT_TOKENS = 2


class Tokenizer:
    """The policy's tokenizer, with the job's chat template and limit on a prompt's length.

    `section` is the job's section whose `max_new_tokens` an error should name.
    """

    def __init__(self, job: Job, model_folder: Path, section: str = "generate") -> None:
        self._data = job.data
        self._tokenizer = AutoTokenizer.from_pretrained(model_folder, trust_remote_code=False)
        config = AutoConfig.from_pretrained(model_folder).get_text_config()
        self._has_template = bool(job.data.chat_template or self._tokenizer.chat_template)
        if job.data.prompt_format == "auto":
            self.is_chat = self._has_template
        else:
            self.is_chat = job.data.prompt_format == "chat"
        context = getattr(config, "max_position_embeddings", None)
        # The most tokens that a prompt may have.
        self.limit = _prompt_limit(job, context, section)
        eos_ids = [self._tokenizer.eos_token_id, *_listed_eos_ids(model_folder, config)]
        self.eos_ids = frozenset(eos_id for eos_id in eos_ids if eos_id is not None)

    def encode(self, prompt: Prompt) -> tuple[list[int], bool]:
        """Returns a prompt's ids, and whether it was cut to the length limit."""
        (ids,) = self.uncut_ids([self.render(prompt)])
        if not ids:
            raise InputError(
                "model: its tokenizer turns a prompt into no tokens. Check that the model's "
                "folder has the tokenizer's files."
            )
        if self.limit is None or len(ids) <= self.limit:
            return ids, False
        if self._data.overlong_prompts == "cut_middle":
            kept_at_start = self.limit // 2
        elif ids[0] == self._tokenizer.bos_token_id:
            kept_at_start = 1
        else:
            kept_at_start = 0
        kept_at_end = self.limit - kept_at_start
        return ids[:kept_at_start] + ids[len(ids) - kept_at_end :], True

    def uncut_ids(self, texts: list[str]) -> list[list[int]]:
        """Returns the ids of rendered texts, however long they are."""
        # A chat template writes the BOS if the model wants one, so the tokenizer must not.
        rows = self._tokenizer(texts, add_special_tokens=not self.is_chat, verbose=False)
        return list(rows["input_ids"])

    def decode(self, response_ids: list[int]) -> str:
        """Returns a response's text, without the closing EOS.

        Other special tokens stay, as rewards may look for them.
        """
        if response_ids and response_ids[-1] in self.eos_ids:
            response_ids = response_ids[:-1]
        text = self._tokenizer.decode(
            response_ids, skip_special_tokens=False, clean_up_tokenization_spaces=False
        )
        return str(text)

    @property
    def special_tokens(self) -> list[str]:
        return list(self._tokenizer.all_special_tokens)

    def render(self, prompt: Prompt) -> str:
        """Returns the text that the model continues: the prompt, in the chat template if any."""
        data = self._data
        if not self.is_chat and isinstance(prompt, str) and data.system_prompt is None:
            return prompt
        if not (self.is_chat and self._has_template):
            if self._has_template:
                fix = "Set it to chat."
            else:
                fix = "This model has none: use plain strings, or set data.chat_template."
            raise InputError(
                "data.prompt_format: `chat`, a system prompt and prompts that are lists of "
                f"messages all need a chat template. {fix}"
            )
        messages = with_system_prompt(as_messages(prompt), data.system_prompt)
        options: dict[str, Any] = dict(data.chat_template_kwargs)
        try:
            # In Jinja's sandbox, and with the messages as values that are never evaluated.
            text = self._tokenizer.apply_chat_template(
                messages,
                chat_template=data.chat_template,
                add_generation_prompt=True,
                tokenize=False,
                **options,
            )
        except (TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise InputError(
                f"data: the chat template refuses a prompt: {error}. Change its roles, "
                "data.system_prompt, data.chat_template or data.chat_template_kwargs."
            ) from None
        return str(text)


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
    if (limit or MIN_PROMPT_TOKENS) + new_tokens > context:
        keys = f"{section}.max_new_tokens"
        if limit:
            keys += " and data.max_prompt_tokens"
        raise InputError(
            f"{keys}: prompt and response must fit the model's context of {context} tokens "
            "together. Choose less."
        )
    return limit or context - new_tokens
