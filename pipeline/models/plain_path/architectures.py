"""What the plain path knows of an architecture without running it."""

import functools
import importlib.util
import inspect
import re
import sys
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

# These take a token's position from `position_ids` alone, and never from the length of the cache,
# so sequences of any lengths can share one. A list and not a probe, as some models count the
# cache's length only in steps of thousands. The tests decode with every entry. Those that the fast
# path covers come here when their rotary embedding depends on the length.
PADDED_MODEL_TYPES = frozenset(
    {
        "apertus",
        "bamba",
        "cohere",
        "cohere2",
        "deepseek_v3",
        "ernie4_5",
        "exaone4",
        "falcon_h1",
        "falcon_mamba",
        "gemma3_text",
        "gemma3n_text",
        "gemma4_text",
        "gemma4_unified_text",
        "glm4",
        "glm4_moe",
        "granite",
        "granitemoe",
        "granitemoehybrid",
        "jamba",
        "kimi_linear",
        "lfm2",
        "lfm2_moe",
        "llama",
        "mamba",
        "mamba2",
        "minimax_m2",
        "ministral",
        "ministral3",
        "mistral",
        "nemotron_h",
        "olmo3",
        "olmo_hybrid",
        "olmoe",
        "opt",
        "phi",
        "phi3",
        "qwen2",
        "qwen2_moe",
        "qwen3",
        "qwen3_5_moe_text",
        "qwen3_5_text",
        "qwen3_next",
        "seed_oss",
        "starcoder2",
        "zamba2",
    }
)

# With a cache these give other logits than their whole forward pass does.
UNCACHED_MODEL_TYPES = frozenset({"cpmant", "moshi", "prophetnet"})

# The names to install, of those packages that are imported under another.
DISTRIBUTIONS = {"fla": "flash-linear-attention"}


def cache_name(model: nn.Module, config: PreTrainedConfig) -> str | None:
    """Returns the name of a model's cache, or None if it must run from the start for each token."""
    if config.model_type in UNCACHED_MODEL_TYPES:
        return None
    arguments = inspect.signature(model.forward).parameters
    if "cache_params" in arguments and config.model_type in PADDED_MODEL_TYPES:
        return "cache_params"
    return "past_key_values" if "past_key_values" in arguments else None


def rope_limits(config: PreTrainedConfig) -> dict[str, int]:
    """Returns the length past which a rotary embedding changes, for each kind that does."""
    rope: dict[str, Any] = getattr(config, "rope_parameters", None) or {}
    per_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    limits = {}
    for entry in (rope, *per_layer_type):
        if entry.get("rope_type") == "dynamic":
            limits["dynamic"] = config.max_position_embeddings
        elif entry.get("rope_type") == "longrope":
            limits["longrope"] = entry["original_max_position_embeddings"]
    return limits


def missing_kernels(body: nn.Module) -> list[str]:
    """Names the packages that transformers would run this model with on a GPU, but lacks."""
    # transformers keeps no table of them: each is an argument of a decorator.
    wanted = re.findall(r'_with_fallback\(\s*"\w+",\s*"(\w+)"', source_of(body))
    missing = {package for package in wanted if not importlib.util.find_spec(package)}
    return sorted(DISTRIBUTIONS.get(package, package.replace("_", "-")) for package in missing)


def source_of(module: nn.Module) -> str:
    """Returns the text of the file that defines a module's class."""
    return _source(type(module).__module__)


@functools.cache
def _source(name: str) -> str:
    return inspect.getsource(sys.modules[name])
