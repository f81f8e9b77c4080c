"""Estimates the memory of each stage from the shapes of its models."""

import warnings
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.fast_path.policy import LOGITS_PER_CHUNK
from rollq.pipeline.models.lora import add_adapter
from rollq.schemas.job import Stage
from rollq.schemas.sections.section import Dtype

# Copies of a chunk of float32 logits that are alive at once.
LOGIT_COPIES = 4


def estimate_memory(
    inputs: Inputs, dtype: Dtype, prompt_tokens: int
) -> tuple[int, dict[Stage, int]]:
    """The policy's weights, and the bytes of tensors on a worker that serves only one stage."""
    job, size = inputs.job, 4 if dtype == "float32" else 2
    config = AutoConfig.from_pretrained(inputs.model_folder)
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        model = AutoModelForCausalLM.from_config(config)
    weights = _count(model)
    if job.lora:
        with warnings.catch_warnings(action="ignore"):
            add_adapter(model, inputs)
    # Each trained weight has a gradient and AdamW's two moments, all in float32.
    training = 16 * _count(model, trained=True) + size * weights * (bool(job.lora) or size == 2)
    shape = _Shape(config.get_text_config())
    longest = prompt_tokens + job.generate.max_new_tokens
    rollouts = job.prompts_per_batch * job.generate.rollouts_per_prompt
    decoded = min(rollouts, job.generate.micro_batch_size)

    def tokens(prompts: int) -> int:
        distinct = prompts * (
            prompt_tokens + job.generate.rollouts_per_prompt * job.generate.max_new_tokens
        )
        return max(longest, min(distinct, job.train.micro_batch_tokens))

    def logits(rows: int) -> int:
        return 4 * LOGIT_COPIES * min(rows * shape.vocabulary, LOGITS_PER_CHUNK)

    scored, trained = tokens(job.prompts_per_batch), tokens(job.train.prompts_per_step)
    copies = 2 if job.needs_reference and not job.lora else 1
    kept = shape.layers * shape.per_layer
    if job.train.activation_checkpointing:
        kept = shape.layers * shape.width + shape.per_layer
    return weights, {
        "generate": size * (weights + decoded * longest * shape.cached) + logits(decoded),
        "reward": sum(_reward(inputs, index, size, longest) for index in range(len(job.rewards))),
        "logprob": size * (copies * weights + scored * shape.per_layer) + logits(scored),
        "update": training + size * trained * kept + logits(trained),
    }


class _Shape:
    def __init__(self, config: Any) -> None:
        self.width = width = getattr(config, "hidden_size", 0)
        heads = getattr(config, "num_attention_heads", 1)
        key_width = getattr(config, "head_dim", None) or width // heads
        inner = getattr(config, "intermediate_size", None) or 4 * width
        self.layers, self.vocabulary = getattr(config, "num_hidden_layers", 1), config.vocab_size
        # The numbers that a token leaves in the cache, and in one layer for the backward pass.
        self.cached = (
            2 * self.layers * key_width * (getattr(config, "num_key_value_heads", 0) or heads)
        )
        self.per_layer = 12 * width + 4 * inner


def _count(model: torch.nn.Module, trained: bool = False) -> int:
    return sum(p.numel() for p in model.parameters() if p.requires_grad or not trained)


def _reward(inputs: Inputs, index: int, policy_size: int, tokens: int) -> int:
    if (reward := inputs.job.rewards[index]).type != "model":
        return 0
    config = AutoConfig.from_pretrained(inputs.reward_folder(index))
    with torch.device("meta"):
        weights = _count(AutoModelForSequenceClassification.from_config(config))
    size = {"float32": 4, "bfloat16": 2}.get(reward.dtype, policy_size)
    per_layer: int = _Shape(config.get_text_config()).per_layer
    return size * (weights + reward.micro_batch_size * tokens * per_layer)
