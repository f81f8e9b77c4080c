"""Loads policies onto the device."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
)

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.devices import DTYPES, find_device
from rollq.pipeline.models.paths import attention_for, policy_for
from rollq.pipeline.models.policy import Policy
from rollq.schemas.errors import RollqError

transformers.logging.disable_progress_bar()


def load_start(
    inputs: Inputs, *, trainable: bool = False, device: torch.device | None = None
) -> Policy:
    """Loads the model that a job starts from, without any adapter."""
    model = inputs.job.model
    dtype = DTYPES[model.dtype]
    head_dtype = DTYPES.get(model.head_dtype)
    return load_policy(inputs.model_source, dtype, model.revision, trainable, device, head_dtype)


def load_version(inputs: Inputs, folder: Path) -> Policy:
    """Loads the version in a folder, of a job that trains all weights."""
    model = inputs.job.model
    return load_policy(str(folder), DTYPES[model.dtype], head_dtype=DTYPES.get(model.head_dtype))


def empty_model(folder: Path | str, dtype: torch.dtype | None = None) -> Any:
    """Makes the model that `load_policy` would load from a folder, on the meta device."""
    config = AutoConfig.from_pretrained(folder)
    attention = attention_for(config.get_text_config())
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)


def load_policy(
    path: str,
    dtype: torch.dtype,
    revision: str | None = None,
    trainable: bool = False,
    device: torch.device | None = None,
    head_dtype: torch.dtype | None = None,
) -> Policy:
    """Loads a policy that computes in `dtype`. A `trainable` one has float32 weights."""
    config = AutoConfig.from_pretrained(path, revision=revision)
    attention = attention_for(config.get_text_config())
    weights_dtype = torch.float32 if trainable else dtype
    model = load_model(path, weights_dtype, revision, attention)
    device = device or find_device()
    for parameter in model.parameters():
        # A copy even on the CPU: where a mapped file puts a matrix can change how it is rounded.
        parameter.data = parameter.data.to(device, copy=True)
    model.to(device)
    return policy_for(model, dtype, head_dtype)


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


def refuse_missing_weights(path: str, loading: dict[str, Any]) -> None:
    missing = sorted(loading["missing_keys"])
    if missing:
        raise RollqError(
            f"the checkpoint {path} lacks {len(missing)} of the model's weights, such as "
            f"{missing[0]}, which would start out random. Use a complete checkpoint."
        )
