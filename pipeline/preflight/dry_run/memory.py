"""Estimates the memory of each stage from the shapes of its models."""

import warnings
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.devices import resolve_micro_batch_tokens
from rollq.pipeline.models.output_head import LOGITS_PER_CHUNK
from rollq.pipeline.models.weights.lora import add_adapter
from rollq.schemas.job import Job, Stage
from rollq.schemas.sections.section import Dtype

BYTES_PER_NUMBER = {"float32": 4, "bfloat16": 2}
# A trained weight, its gradient and AdamW's two moments, all in float32.
BYTES_PER_TRAINED_WEIGHT = 16
# Copies of a chunk of float32 logits that are alive at once.
LOGIT_COPIES = 4


class _Shape:
    """The sizes of a model that decide its memory, with a guess for any that it does not state."""

    def __init__(self, config: Any) -> None:
        config = config.get_text_config()
        self.width: int = getattr(config, "hidden_size", 0)
        heads = getattr(config, "num_attention_heads", 1)
        head_width = getattr(config, "head_dim", None) or self.width // heads
        key_value_heads = getattr(config, "num_key_value_heads", 0) or heads
        mlp_width = getattr(config, "intermediate_size", None) or 4 * self.width
        self.layers: int = getattr(config, "num_hidden_layers", 1)
        self.vocabulary: int = config.vocab_size
        # The numbers that a token leaves in the cache: a key and a value in each layer.
        self.cached_per_token: int = 2 * self.layers * head_width * key_value_heads
        # The numbers that a token leaves in one layer for the backward pass.
        self.activations_per_layer: int = 12 * self.width + 4 * mlp_width

    def logit_bytes(self, tokens: int) -> int:
        logits = min(tokens * self.vocabulary, LOGITS_PER_CHUNK)
        return BYTES_PER_NUMBER["float32"] * LOGIT_COPIES * logits


def estimate_memory(
    inputs: Inputs, dtype: Dtype, prompt_tokens: int
) -> tuple[int, dict[Stage, int]]:
    """Returns the number of the policy's weights, and the bytes of tensors for each stage.

    The bytes are those on a worker that serves only that stage, with prompts of `prompt_tokens`.
    """
    estimate = _Estimate(inputs, dtype, prompt_tokens)
    return estimate.weights, {
        "generate": estimate.generate_bytes(),
        "reward": estimate.reward_bytes(),
        "logprob": estimate.logprob_bytes(),
        "update": estimate.update_bytes(),
    }


class _Estimate:
    """The sizes of one job and its policy, from which each stage's memory follows."""

    def __init__(self, inputs: Inputs, dtype: Dtype, prompt_tokens: int) -> None:
        self._inputs = inputs
        self._job: Job = inputs.job
        self._is_float32 = dtype == "float32"
        self._number_bytes = BYTES_PER_NUMBER["float32" if self._is_float32 else "bfloat16"]
        self._prompt_tokens = prompt_tokens
        self._rollout_tokens = prompt_tokens + inputs.job.generate.max_new_tokens

        config = AutoConfig.from_pretrained(inputs.model_folder)
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            model = AutoModelForCausalLM.from_config(config)
        self.weights = _count_weights(model)
        if inputs.job.lora:
            with warnings.catch_warnings(action="ignore"):
                add_adapter(model, inputs)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        self._trained_weights: int = sum(weight.numel() for weight in trained)
        self._shape = _Shape(config)

    def generate_bytes(self) -> int:
        job = self._job
        rollouts = job.prompts_per_batch * job.generate.rollouts_per_prompt
        decoded = min(rollouts, job.generate.micro_batch_size)
        cache = decoded * self._rollout_tokens * self._shape.cached_per_token
        return self._number_bytes * (self.weights + cache) + self._shape.logit_bytes(decoded)

    def reward_bytes(self) -> int:
        total = 0
        for index, reward in enumerate(self._job.rewards):
            if reward.type != "model":
                continue
            config = AutoConfig.from_pretrained(self._inputs.reward_folder(index))
            with torch.device("meta"):
                weights = _count_weights(AutoModelForSequenceClassification.from_config(config))
            tokens = reward.micro_batch_size * self._rollout_tokens
            activations = tokens * _Shape(config).activations_per_layer
            number_bytes = BYTES_PER_NUMBER.get(reward.dtype, self._number_bytes)
            total += number_bytes * (weights + activations)
        return total

    def logprob_bytes(self) -> int:
        job = self._job
        # With LoRA, the reference is the same model without its adapter.
        copies = 2 if job.needs_reference and not job.lora else 1
        tokens = self._micro_batch_tokens(job.prompts_per_batch)
        numbers = copies * self.weights + tokens * self._shape.activations_per_layer
        return self._number_bytes * numbers + self._shape.logit_bytes(tokens)

    def update_bytes(self) -> int:
        job = self._job
        shape = self._shape
        weight_bytes = BYTES_PER_TRAINED_WEIGHT * self._trained_weights
        if job.lora or not self._is_float32:
            # The model that runs is then not the same tensors as the trained weights.
            weight_bytes += self._number_bytes * self.weights
        if job.train.activation_checkpointing is True:
            kept_per_token = shape.layers * shape.width + shape.activations_per_layer
        else:
            kept_per_token = shape.layers * shape.activations_per_layer
        tokens = self._micro_batch_tokens(job.train.prompts_per_step)
        activation_bytes = self._number_bytes * tokens * kept_per_token
        return weight_bytes + activation_bytes + shape.logit_bytes(tokens)

    def _micro_batch_tokens(self, prompts: int) -> int:
        """Returns the tokens of the largest micro-batch that so many prompts' groups give."""
        generate = self._job.generate
        # A group's rollouts share their prompt.
        group_tokens = self._prompt_tokens + generate.rollouts_per_prompt * generate.max_new_tokens
        tokens = min(
            prompts * group_tokens, resolve_micro_batch_tokens(self._job.train.micro_batch_tokens)
        )
        return max(self._rollout_tokens, tokens)


def _count_weights(model: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())
