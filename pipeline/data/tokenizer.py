"""The only place where a prompt becomes token ids and a response becomes text."""

import json
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoConfig, AutoTokenizer

from rollq.pipeline.data.conversation import Prompt, as_messages, with_system_prompt
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job


class Tokenizer:
    def __init__(self, job: Job, model_folder: Path, section: str = "generate") -> None:
        self._data = job.data
        self._tokenizer = AutoTokenizer.from_pretrained(model_folder, trust_remote_code=False)
        config = AutoConfig.from_pretrained(model_folder).get_text_config()
        self._has_template = bool(job.data.chat_template or self._tokenizer.chat_template)
        self.is_chat = {"chat": True, "plain": False}.get(
            job.data.prompt_format, self._has_template
        )
        self.limit = _prompt_limit(job, getattr(config, "max_position_embeddings", None), section)
        generation_file = model_folder / "generation_config.json"
        generation = json.loads(generation_file.read_bytes()) if generation_file.exists() else {}
        listed = generation.get("eos_token_id", getattr(config, "eos_token_id", None))
        ids = [self._tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        self.eos_ids = frozenset(id_ for id_ in ids if id_ is not None)

    def encode(self, prompt: Prompt) -> tuple[list[int], bool]:
        """The prompt's ids, and whether it was cut to the length limit."""
        ids, limit = self.whole_ids([self.render(prompt)])[0], self.limit
        if not ids:
            raise InputError(
                "model: its tokenizer turns a prompt into no tokens. Check that the model's "
                "folder has the tokenizer's files."
            )
        if limit is None or len(ids) <= limit:
            return ids, False
        has_bos = ids[0] == self._tokenizer.bos_token_id
        head = limit // 2 if self._data.overlong_prompts == "cut_middle" else int(has_bos)
        return ids[:head] + ids[len(ids) - limit + head :], True

    def whole_ids(self, texts: list[str]) -> list[list[int]]:
        # A chat template writes the BOS if the model wants one, so the tokenizer must not.
        rows = self._tokenizer(texts, add_special_tokens=not self.is_chat, verbose=False)
        return list(rows["input_ids"])

    def decode(self, response_ids: list[int]) -> str:
        """Without the closing EOS, but with other special tokens, which rewards may look for."""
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
        """The text that the model continues."""
        data = self._data
        if not self.is_chat and isinstance(prompt, str) and data.system_prompt is None:
            return prompt
        if not (self.is_chat and self._has_template):
            raise InputError(
                "data.prompt_format: `chat`, a system prompt and prompts that are lists of "
                "messages all need a chat template. "
                + (
                    "Set it to chat."
                    if self._has_template
                    else "This model has none: use plain strings, or set data.chat_template."
                )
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


def _prompt_limit(job: Job, context: int | None, section: str) -> int | None:
    limit, new_tokens = job.data.max_prompt_tokens, job.generate.max_new_tokens
    if context is None:
        return limit
    if (limit or 2) + new_tokens > context:
        keys = f"{section}.max_new_tokens" + (" and data.max_prompt_tokens" if limit else "")
        raise InputError(
            f"{keys}: prompt and response must fit the model's context of {context} tokens "
            "together. Choose less."
        )
    return limit or context - new_tokens
