"""Loads policies onto the device."""

from typing import Any, Literal

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
)

from rollq.pipeline.models.fast_path.architectures import why_not_fast
from rollq.pipeline.models.fast_path.attention import FAST_ATTENTION
from rollq.pipeline.models.fast_path.cpu_linear import speed_up_linear_layers
from rollq.pipeline.models.fast_path.policy import FastPolicy
from rollq.pipeline.models.plain import PlainPolicy
from rollq.pipeline.models.policy import Policy
from rollq.schemas.errors import RollqError
from rollq.schemas.sections.section import Dtype

DTYPES: dict[str, torch.dtype] = {"float32": torch.float32, "bfloat16": torch.bfloat16}

transformers.logging.disable_progress_bar()


def find_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def use_threads(count: int | None) -> None:
    """Sets the number of torch's CPU threads, unless `count` is None."""
    if count:
        torch.set_num_threads(count)


def resolve_dtype(setting: Dtype | Literal["auto"]) -> Dtype:
    """Resolves `auto` to bfloat16 on a GPU that has it natively, and else to float32."""
    if setting != "auto":
        return setting
    native = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if native else "float32"


def load_policy(
    path: str,
    dtype: torch.dtype,
    revision: str | None = None,
    trainable: bool = False,
    device: torch.device | None = None,
) -> Policy:
    """Loads a policy that computes in `dtype`. A `trainable` one has float32 weights."""
    config = AutoConfig.from_pretrained(path, revision=revision)
    reason = why_not_fast(config)
    attention = exact_attention(config) if reason else FAST_ATTENTION
    weights_dtype = torch.float32 if trainable else dtype
    model = load_model(path, weights_dtype, revision, attention)
    device = device or find_device()
    for parameter in model.parameters():
        # A copy even on the CPU: where a mapped file puts a matrix can change how it is rounded.
        parameter.data = parameter.data.to(device, copy=True)
    model.to(device)
    if reason is None:
        speed_up_linear_layers(model)
        return FastPolicy(model, dtype)
    notice = f"Using the plain path, which is exact but runs one rollout at a time: {reason}."
    return PlainPolicy(model, dtype, notice)


def load_model(
    path: str, dtype: torch.dtype, revision: str | None, attention: str | None = None
) -> Any:
    """Loads a transformers model into host memory, and refuses an incomplete checkpoint."""
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        path,
        revision=revision,
        dtype=dtype,
        attn_implementation=attention,
        # Sampling follows the job alone, and a checkpoint's own settings may refuse to be saved.
        generation_config=GenerationConfig(),
        output_loading_info=True,
    )
    model, loading = loaded
    refuse_missing_weights(path, loading)
    return model


def exact_attention(config: PreTrainedConfig) -> str | None:
    """Names the attention kernel that a model needs, or None if the default is exact.

    Of transformers' own kernels, only the eager one applies a soft cap to attention.
    """
    return "eager" if getattr(config, "attn_logit_softcapping", None) else None


def refuse_missing_weights(path: str, loading: dict[str, Any]) -> None:
    missing = sorted(loading["missing_keys"])
    if missing:
        raise RollqError(
            f"the checkpoint {path} lacks {len(missing)} of the model's weights, such as "
            f"{missing[0]}, which would start out random. Use a complete checkpoint."
        )
