"""The device that this process computes on, and the defaults that follow from it."""

import functools
import os
from typing import Literal

import torch

from rollq.schemas.sections.section import Dtype
from rollq.schemas.sections.train import CPU_MICRO_BATCH_TOKENS, GPU_MICRO_BATCH_TOKENS

DTYPES: dict[str, torch.dtype] = {"float32": torch.float32, "bfloat16": torch.bfloat16}
# torch's variable for the settings of its allocator, and the older name that it still reads.
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def find_device() -> torch.device:
    """Returns the device that models go on. If that is a GPU, torch is set up for it first."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    avoid_cudnn_attention()
    _use_expandable_segments()
    return torch.device("cuda")


def gpu_bytes(device: torch.device) -> int | None:
    """Returns the size of a GPU's memory, or None for any other device."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def avoid_cudnn_attention() -> None:
    """Keeps torch's attention off cuDNN, which it would pick on an H100 whenever there is a mask.

    That kernel's backward pass gives NaN at some lengths, and it builds a plan for each new shape.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


@functools.cache
def _use_expandable_segments() -> None:
    """Keeps micro-batches of ever new lengths from fragmenting the GPU's memory.

    It is set in this process and not in the environment, which vLLM's child would inherit: the
    memory pool of its sleep mode cannot have such segments. A user's own settings are left alone.
    """
    if not any(name in os.environ for name in ALLOCATOR_VARIABLES):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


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
