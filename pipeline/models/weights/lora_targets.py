"""Decides which layers get a LoRA adapter, and finds those on which vLLM cannot serve one."""

import re
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from rollq.pipeline.models.weights.wrappers import is_wrapper, name_of, text_modules

ALL_LINEAR = "all-linear"
LINEAR_LAYERS = (nn.Linear, Conv1D)
# The text models on whose embedding and output head vLLM takes an adapter.
VLLM_ADAPTS_EMBEDDINGS = frozenset(
    {
        *("apertus", "cohere", "cohere2", "exaone4", "exaone_moe", "falcon_h1", "granite"),
        *("granitemoe", "granitemoehybrid", "granitemoeshared", "jamba", "lfm2", "lfm2_moe"),
        *("llama", "mistral", "mixtral", "nemotron", "nemotron_h", "phi3", "phimoe", "qwen3"),
        *("qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe"),
    }
)


def has_experts(model: Any) -> bool:
    return any("expert" in type(module).__name__.lower() for module in text_modules(model).values())


def fused_experts(model: Any) -> list[str]:
    """Names the fused experts, which are weights with no layer of their own."""
    return [name for name, weight in model.named_parameters() if weight.ndim == 3]


def peft_targets(model: Any, named: list[str] | None) -> dict[str, Any]:
    """Returns the settings of peft's that put an adapter on the named layers, or the default."""
    if not named:
        is_dense_text_model = not (has_experts(model) or is_wrapper(model))
        return {"target_modules": ALL_LINEAR if is_dense_text_model else _default_layers(model)}
    modules = text_modules(model)
    weights = fused_experts(model)
    fused = [name for name in named if matches(name, weights) and not matches(name, modules)]
    return {
        "target_modules": [name for name in named if name not in fused],
        "target_parameters": fused or None,
        "exclude_modules": _outside_text_model(model) if is_wrapper(model) else None,
    }


def matches(target: str, names: Any) -> bool:
    """Whether a target is one of the names, or the end of one, as peft matches them."""
    return any(f".{name}".endswith(f".{target}") for name in names)


def why_vllm_cannot_adapt(model: Any, name: str) -> str | None:
    """Returns the reason why vLLM cannot serve an adapter on a layer, or None if it can."""
    layer = model.get_submodule(name)
    parent_name, _, short_name = name.rpartition(".")
    text_config = model.config.get_text_config()
    if layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        if text_config.model_type in VLLM_ADAPTS_EMBEDDINGS:
            return None
        return f"vLLM takes no adapter on {short_name} of the {text_config.model_type} architecture"
    if not isinstance(layer, LINEAR_LAYERS) or ".experts." in name:
        return f"vLLM takes no adapter on {name}"
    if short_name == "kv_b_proj":
        return "vLLM folds kv_b_proj into its attention kernel, where an adapter has no effect"
    has_values = getattr(model.get_submodule(parent_name), "v_proj", None) is not None
    if (
        short_name == "k_proj"
        and getattr(text_config, "attention_k_eq_v", False)
        and not has_values
    ):
        return "vLLM would adapt only the keys of a k_proj that also makes the values"
    return None


def _default_layers(model: Any) -> list[str]:
    """Lists the text model's linear layers that vLLM can adapt: with experts, only attention's."""
    head = model.get_output_embeddings()
    names = [
        name
        for name, module in text_modules(model).items()
        if isinstance(module, LINEAR_LAYERS) and module is not head
    ]
    if has_experts(model):
        names = [name for name in names if _is_in_attention(model, name)]
    return [name for name in names if not why_vllm_cannot_adapt(model, name)]


def _is_in_attention(model: Any, name: str) -> bool:
    parent_name = name.rpartition(".")[0]
    parent_class = type(model.get_submodule(parent_name)).__name__
    return parent_name.endswith("attn") or "Attention" in parent_class


def _outside_text_model(model: Any) -> str:
    """Makes the pattern of all that is neither in a wrapper's text model nor its output head."""
    body = re.escape(name_of(model.get_decoder(), model))
    head = re.escape(name_of(model.get_output_embeddings(), model))
    return rf"(?!{body}\.|{head}$).*"
