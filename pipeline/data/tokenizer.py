"""The only place where a prompt becomes token ids and a response becomes text."""

import json
from pathlib import Path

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
        self._limit = _prompt_limit(job, getattr(config, "max_position_embeddings", None), section)
        generation_file = model_folder / "generation_config.json"
        generation = json.loads(generation_file.read_bytes()) if generation_file.exists() else {}
        listed = generation.get("eos_token_id", getattr(config, "eos_token_id", None))
        ids = [self._tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        self.eos_ids = frozenset(id_ for id_ in ids if id_ is not None)

    def encode(self, prompt: Prompt) -> tuple[list[int], bool]:
        """The prompt's ids, and whether it lost its start to the length limit."""
        ids = self._encode_whole(prompt)
        if not ids:
            raise InputError(
                "model: its tokenizer turns a prompt into no tokens. Check that the model's "
                "folder has the tokenizer's files."
            )
        if self._limit is None or len(ids) <= self._limit:
            return ids, False
        bos = ids[:1] if ids[0] == self._tokenizer.bos_token_id else []
        return bos + ids[len(ids) - self._limit + len(bos) :], True

    def decode(self, response_ids: list[int]) -> str:
        """Without the closing EOS, but with other special tokens, which rewards may look for."""
        if response_ids and response_ids[-1] in self.eos_ids:
            response_ids = response_ids[:-1]
        text = self._tokenizer.decode(
            response_ids, skip_special_tokens=False, clean_up_tokenization_spaces=False
        )
        return str(text)

    def _encode_whole(self, prompt: Prompt) -> list[int]:
        tokenizer, data = self._tokenizer, self._data
        has_template = bool(tokenizer.chat_template)
        if data.prompt_format == "plain" or (data.prompt_format == "auto" and not has_template):
            if isinstance(prompt, str) and data.system_prompt is None:
                return list(tokenizer.encode(prompt, verbose=False))
        elif has_template:
            # The template writes the BOS if the model wants one, so the tokenizer must not.
            return list(
                tokenizer.encode(self._render(prompt), add_special_tokens=False, verbose=False)
            )
        raise InputError(
            "data.prompt_format: `chat`, a system prompt and prompts that are lists of messages "
            "all need a chat template. "
            + ("Set it to chat." if has_template else "This model has none: use plain strings.")
        )

    def _render(self, prompt: Prompt) -> str:
        messages = with_system_prompt(as_messages(prompt), self._data.system_prompt)
        try:
            text = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise InputError(
                f"data: the model's chat template refuses a prompt: {error}. "
                "Change its roles, or data.system_prompt."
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
