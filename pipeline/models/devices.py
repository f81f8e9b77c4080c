"""The device that this process computes on, and the defaults that follow from it."""

from typing import Literal

import torch

from rollq.schemas.sections.section import Dtype
from rollq.schemas.sections.train import CPU_MICRO_BATCH_TOKENS, GPU_MICRO_BATCH_TOKENS

DTYPES: dict[str, torch.dtype] = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def find_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def gpu_bytes(device: torch.device) -> int | None:
    """Returns the size of a GPU's memory, or None for any other device."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def avoid_cudnn_attention() -> None:
    """Keeps torch's attention off cuDNN, which it would pick on an H100 whenever there is a mask.

    That kernel's backward pass gives NaN at some lengths, and it builds a plan for each new shape.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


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


def resolve_micro_batch_tokens(setting: int | Literal["auto"]) -> int:
    """Resolves `auto` to the token budget that suits this process's device."""
    if setting != "auto":
        return setting
    return GPU_MICRO_BATCH_TOKENS if torch.cuda.is_available() else CPU_MICRO_BATCH_TOKENS
