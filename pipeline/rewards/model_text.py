"""Prepares a reward model's input, and finds its output that is the score. Needs no weights."""

from typing import Any

from transformers import AutoConfig

from rollq.pipeline.data.chat_template import TEMPLATE_ERRORS, ChatTemplate
from rollq.pipeline.data.conversation import as_text, conversation_of
from rollq.pipeline.data.tokenizer import load_tokenizer
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards.chats import whole_chat
from rollq.pipeline.rewards.interface import Rollout
from rollq.schemas.errors import InputError, suggest
from rollq.schemas.sections.rewards import ModelReward

# Tokenizers without a limit give a huge number.
NO_LIMIT = 10**9

# `input_ids`, and `token_type_ids` if the model takes them.
Encoding = dict[str, list[int]]


class ModelText:
    """All of a reward model but its weights: its configuration, tokenizer, limit and label."""

    def __init__(self, inputs: Inputs, index: int) -> None:
        reward = inputs.job.rewards[index]
        folder = inputs.reward_folder(index)
        assert isinstance(reward, ModelReward)
        self.reward = reward
        self._data = inputs.job.data
        self._key = f"rewards.{index}"
        self.config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        saved_as = (self.config.architectures or [self.config.model_type])[0]
        if not saved_as.endswith("ForSequenceClassification"):
            raise InputError(
                f"{self._key}.model: {reward.model} is a {saved_as}, which has no score to give. "
                "Name one that was saved as a sequence classifier."
            )
        # Long inputs are cut from the left, as it is the response that is to be judged.
        self._tokenizer = load_tokenizer(folder, truncation_side="left")
        self._template: ChatTemplate | None = None
        if self._tokenizer.chat_template:
            self._template = ChatTemplate(self._tokenizer, self._data.template_date)
        context = getattr(self.config.get_text_config(), "max_position_embeddings", NO_LIMIT)
        context = min(context, self._tokenizer.model_max_length, NO_LIMIT)
        if (reward.max_tokens or 0) > context:
            raise InputError(f"{self._key}.max_tokens: set it to at most the model's {context}.")
        self.limit: int = reward.max_tokens or context
        self.label = self._find_label()

    def encode(self, rollout: Rollout) -> tuple[Encoding, bool]:
        """Returns the model's input, and whether it lost its start to the length limit."""
        texts, options = self._texts(rollout)
        encoding = self._tokenize(texts, **options)
        is_truncated = len(encoding["input_ids"]) > self.limit
        if is_truncated:
            encoding = self._tokenize(texts, **options, truncation=True, max_length=self.limit)
        if not encoding["input_ids"]:
            return {"input_ids": [self._tokenizer.eos_token_id]}, False
        return encoding, is_truncated

    def _tokenize(self, texts: list[str], **options: Any) -> Encoding:
        # As a batch of one: alone, a pair whose response is empty would be taken for no pair.
        batches = [[text] for text in texts]
        rows = self._tokenizer(*batches, **options, verbose=False)
        return {name: rows[name][0] for name in ("input_ids", "token_type_ids") if name in rows}

    def _texts(self, rollout: Rollout) -> tuple[list[str], dict[str, Any]]:
        """Returns the text, or pair of texts, that the model reads, and the tokenizer's options."""
        conversation = conversation_of(self._data, rollout["data"])
        response = rollout["response"]
        if self.reward.input == "response":
            return [response], {}
        if self.reward.input == "pair":
            return [conversation.text, response], {}
        messages = whole_chat(self._data, rollout)
        if not self._template:
            is_plain = isinstance(conversation.prompt, str) and not conversation.earlier
            is_plain &= "chat" not in rollout
            return [conversation.text + response if is_plain else as_text(messages)], {}
        # The row's other variables are meant for the policy's template.
        tools = (
            {"tools": conversation.variables["tools"]} if "tools" in conversation.variables else {}
        )
        try:
            text = self._template.render(messages, add_generation_prompt=False, variables=tools)
        except TEMPLATE_ERRORS as error:
            raise InputError(
                f"{self._key}: its chat template refuses the conversation: {error}. Change the "
                "roles, or set its `input` to response."
            ) from None
        # The template writes the BOS if the model wants one, so the tokenizer must not.
        return [text], {"add_special_tokens": False}

    def _find_label(self) -> int:
        """Returns the index of the model's output that is the score."""
        labels = {str(name): int(index) for index, name in self.config.id2label.items()}
        wanted = self.reward.label
        key = f"{self._key}.label"
        if wanted is None and len(labels) > 1:
            raise InputError(
                f"{key}: the model has {len(labels)} labels, so name the one to reward: "
                f"{', '.join(list(labels)[:30])}."
            )
        index = labels.get(wanted) if isinstance(wanted, str) else (wanted or 0)
        if index is not None and index in labels.values():
            return index
        raise InputError(
            f"{key}: the model has no label {wanted!r}. {suggest(str(wanted), labels)}"
        )
