"""Decides between the fast path and the plain path, and puts a model on one of them."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from rollq.pipeline.models.devices import avoid_cudnn_attention
from rollq.pipeline.models.experts import set_expert_precisions
from rollq.pipeline.models.fast_path.architectures import logit_scale, why_not_fast
from rollq.pipeline.models.fast_path.attention import FAST_ATTENTION
from rollq.pipeline.models.fast_path.cpu_linear import speed_up_linear_layers
from rollq.pipeline.models.fast_path.policy import FastPolicy
from rollq.pipeline.models.plain_path.policy import PlainPolicy, plain_attention
from rollq.pipeline.models.policy import Policy


def attention_for(config: PreTrainedConfig) -> str | None:
    """Names the attention that a text model is to be loaded with, or None for its default."""
    return plain_attention(config) if why_not_fast(config) else FAST_ATTENTION


def policy_for(
    model: PreTrainedModel, dtype: torch.dtype, head_dtype: torch.dtype | None = None
) -> Policy:
    """Makes the policy of a model that was loaded with `attention_for` its text configuration."""
    avoid_cudnn_attention()
    set_expert_precisions(model)
    config = model.config.get_text_config()
    reason = why_not_fast(config)
    # Some wrappers apply their text model's scale and some do not. The plain path follows each.
    if not reason and config is not model.config and logit_scale(config) != 1:
        reason = "the fast path does not cover a multimodal model whose text model scales logits"
        model.get_decoder().set_attn_implementation(plain_attention(config) or "sdpa")
    if reason:
        return PlainPolicy(model, dtype, head_dtype, reason)
    speed_up_linear_layers(model)
    return FastPolicy(model, dtype, head_dtype)
