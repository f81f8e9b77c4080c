"""The child process that tries CUDA, the fused attention and vLLM's kernels for `gpu_findings`."""

import importlib
import os
import shutil
from collections import Counter
from importlib import metadata

import torch

from rollq.pipeline.system.child import serve
from rollq.pipeline.system.gpus import BYTES_PER_MIB, find_driver, visible_gpus
from rollq.pipeline.system.memory import is_out_of_memory
from rollq.pipeline.system.vllm_setup import has_vllm, set_environment
from rollq.schemas.errors import RollqError, describe

# The level and the text of a finding.
Verdict = tuple[str, str]

# Relative. bfloat16 rounds a result by 0.4% at most.
TOLERANCE = 0.02
# The first major compute capability that has bfloat16 natively.
AMPERE = 8
# What CUDA says of a GPU in exclusive mode that another process has.
TAKEN = "busy or unavailable"
# With less free memory than this, cuBLAS may fail with an error that does not name the cause.
ROOM_BYTES = 2**30
INSTALL_TORCH = "as https://pytorch.org/get-started/locally says"
INSTALL_VLLM = "`pip install '.[vllm]'` in rollq's folder"


class Probes:
    """The checks, each on a type of device. A lack of memory is raised, and is no verdict."""

    def cuda(self, device_type: str) -> Verdict:
        """Multiplies matrices on each device."""
        if device_type == "cuda" and not torch.backends.cuda.is_built():
            fix = f"Install one for CUDA, {INSTALL_TORCH}."
            return "problem", f"torch {torch.__version__} is a build for CPUs. {fix}"
        try:
            cards = Counter(map(_try_device, _devices(device_type)))
        except Exception as error:
            cause = _cause_of(error)
            if TAKEN in cause:
                return "warning", "It was not checked, as another process has the GPU to itself."
            return "problem", f"{cause}. {_fix_for(cause)}"
        listed = ", ".join(f"{count} x {name}" for (name, _), count in cards.items())
        text = f"torch {torch.__version__} computes on {listed}"
        if any(dtype != torch.bfloat16 for _, dtype in cards):
            return "warning", f"{text}, but only in float32. For bfloat16, use Ampere or newer."
        return "ok", f"{text}, in bfloat16."

    def kernels(self, device_type: str) -> Verdict:
        """Runs the self-check of the fused attention."""
        from rollq.pipeline.models.fast_path.self_check import why_not_fused

        reason = why_not_fused(torch.device(device_type))
        if reason:
            fix = "It needs Ampere or newer, and a version of torch that rollq supports."
            return "warning", f"Training uses a slower attention than the fused: {reason}. {fix}"
        return "ok", "The fused attention agrees with plain attention."

    def vllm(self, device_type: str) -> Verdict:
        """Loads vLLM's compiled kernels, and runs one."""
        if not has_vllm():
            return "warning", f"vLLM is not installed, so sampling is slow. Run {INSTALL_VLLM}."
        name = "vLLM"
        try:
            set_environment()
            name = f"vLLM {importlib.import_module('vllm').__version__}"
            _try_vllm(torch.device(device_type))
        except Exception as error:
            fix = f"Run {INSTALL_VLLM} in a new environment, or set generate.engine=transformers."
            beside = f"beside torch {metadata.version('torch')}"
            return "problem", f"{name} does not work {beside}: {_cause_of(error)}. {fix}"
        if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
            return "problem", f"{name} needs a C compiler for Triton's kernels. Install gcc."
        return "ok", f"{name} loads its compiled kernels, and runs one."


def _devices(device_type: str) -> list[torch.device]:
    if device_type != "cuda":
        return [torch.device(device_type)]
    # This raises with the cause, where `is_available` would only say no.
    torch.cuda.init()
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def _try_device(device: torch.device) -> tuple[str, torch.dtype]:
    """Checks a matrix product on a device, and returns its name and the precision that it has."""
    name = "CPU"
    dtype = torch.bfloat16
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        name = f"{card.name} ({card.total_memory / 2**30:.0f} GiB, sm_{card.major}{card.minor})"
        dtype = torch.bfloat16 if card.major >= AMPERE else torch.float32
    left, right = torch.randn(2, 256, 256).to(dtype)
    # The product is cuBLAS's, and the negation a kernel that torch must have for this card.
    _compare(-(left.to(device) @ right.to(device)), -(left.double() @ right.double()))
    return name, dtype


def _try_vllm(device: torch.device) -> None:
    from vllm.platforms import current_platform

    if current_platform.device_type != device.type:
        raise RollqError(f"it is no build for {device.type.upper()}")
    if device.type == "cuda":
        importlib.import_module("vllm.vllm_flash_attn")
    from vllm._custom_ops import rms_norm

    rows = torch.randn(4, 256)
    normed = torch.empty_like(rows, device=device)
    rms_norm(normed, rows.to(device), torch.full([256], 2.0, device=device), 1e-6)
    _compare(normed, 2 * rows / rows.square().mean(-1, keepdim=True).sqrt())


def _compare(found: torch.Tensor, expected: torch.Tensor) -> None:
    error = float((found.cpu() - expected).norm() / expected.norm())
    if not error < TOLERANCE:  # NaN too.
        raise RollqError(f"A result on the device is wrong by {error:.0%}")


def _cause_of(error: Exception) -> str:
    """Returns the first line of an error, or raises it if it is only a lack of memory."""
    if is_out_of_memory(error):
        raise error
    if "CUBLAS_STATUS" in str(error) and _is_any_gpu_full():
        raise MemoryError from error
    return describe(error).strip().partition("\n")[0].rstrip(".")


def _is_any_gpu_full() -> bool:
    return any(
        gpu.total_bytes - gpu.memory_mb * BYTES_PER_MIB < ROOM_BYTES
        for gpu in visible_gpus()
        if gpu.total_bytes and gpu.memory_mb
    )


def _fix_for(cause: str) -> str:
    """Says what to do about the error that torch met on a GPU."""
    needed = torch.version.cuda or ""
    offered = find_driver().cuda_version
    if needed and offered and _major(offered) < _major(needed):
        return (
            f"torch is built for CUDA {needed}, and the driver runs only up to {offered}. Update "
            f"the driver, or install a torch for CUDA {offered} or older, {INSTALL_TORCH}."
        )
    if "no kernel image" in cause:
        cards = ", ".join(torch.cuda.get_arch_list())
        return f"torch has kernels only for {cards}. Install one for this card, {INSTALL_TORCH}."
    return "Look for errors with `nvidia-smi -q`, and reset the GPU or restart the machine."


def _major(version: str) -> int:
    return int(version.partition(".")[0])


if __name__ == "__main__":
    serve(Probes())
