"""Decides which models the fast path computes exactly."""

from transformers import PreTrainedConfig

# A list and not a probe: a window longer than any probe would pass unseen. The tests compare
# every entry with the model's own forward pass, in log-probs and in gradients.
FAST_MODEL_TYPES = frozenset(
    {
        "apertus",
        "cohere2",
        "exaone4",
        "gemma",
        "gemma2",
        "gemma3_text",
        "gemma4_text",
        "gemma4_unified_text",
        "glm4",
        "glm4_moe",
        "gpt2",
        "gpt_neox",
        "gpt_oss",
        "granite",
        "granitemoe",
        "llama",
        "ministral",
        "ministral3",
        "mistral",
        "mixtral",
        "olmo2",
        "olmo3",
        "phi3",
        "qwen2",
        "qwen2_5_vl_text",
        "qwen3",
        "qwen3_moe",
        "qwen3_vl_moe_text",
        "qwen3_vl_text",
        "smollm3",
    }
)

# These change with the longest sequence of a call, so a row would depend on its neighbours.
LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")


def why_not_fast(config: PreTrainedConfig) -> str | None:
    """Returns the reason why a model must take the plain path, or None if it need not."""
    if config.model_type not in FAST_MODEL_TYPES:
        return f"the fast path does not cover the {config.model_type} architecture"
    # With "vision", Gemma 4 looks ahead only within an image.
    looks_ahead = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if looks_ahead or not getattr(config, "is_causal", True):
        return "its attention is not causal"
    rope = getattr(config, "rope_parameters", None) or {}
    per_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    if any(entry.get("rope_type") in LENGTH_DEPENDENT_ROPE for entry in [rope, *per_layer_type]):
        return "its rotary embedding depends on the length of the sequence"
    return None


def logit_scale(config: PreTrainedConfig) -> float:
    """Returns what a text model multiplies its logits by."""
    match config.model_type:
        case "cohere2":
            return float(config.logit_scale)
        case "granite" | "granitemoe":
            return 1 / float(config.logits_scaling)
    return 1.0
