"""Decides which models the fast path computes exactly."""

from transformers import PreTrainedConfig

# A list and not a probe: a window longer than any probe would pass unseen. The tests compare
# every entry with the model's own forward pass, in log-probs and in gradients.
FAST_MODEL_TYPES = frozenset(
    {
        "gemma",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "gpt_neox",
        "llama",
        "mistral",
        "mixtral",
        "olmo2",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "smollm3",
    }
)

# These change with the longest sequence of a call, so a row would depend on its neighbours.
LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")


def why_not_fast(config: PreTrainedConfig) -> str | None:
    """Returns the reason why a model must take the plain path, or None if it need not."""
    if config.model_type not in FAST_MODEL_TYPES:
        return f"the fast path does not cover the {config.model_type} architecture"
    if getattr(config, "use_bidirectional_attention", False):
        return "its attention is not causal"
    rope = getattr(config, "rope_parameters", None) or {}
    per_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    if any(entry.get("rope_type") in LENGTH_DEPENDENT_ROPE for entry in [rope, *per_layer_type]):
        return "its rotary embedding depends on the length of the sequence"
    return None
