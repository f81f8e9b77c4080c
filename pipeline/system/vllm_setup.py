"""Finds and starts vLLM."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

# Defaults: a variable that the user has set stays as it is.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    # Else it probes an outside address to find its own, and listens on that.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # A fork cannot use CUDA once its parent has.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_LOGGING_LEVEL": "WARNING",
    # Else its warm-up needs nvcc, to compile a sampler that seeded requests never use.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
CPU_ENVIRONMENT = {
    "TORCH_COMPILE_DISABLE": "1",
    # Else each rank wants a NUMA node to itself.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
CPU_CACHE_BYTES = 2**30
# The values that vLLM takes for its largest LoRA rank.
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def has_vllm() -> bool:
    return importlib.util.find_spec("vllm") is not None


def set_environment() -> None:
    """Gives vLLM's environment variables rollq's defaults."""
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def start_vllm(model: str, **options: Any) -> Any:
    """Loads a model in vLLM, and returns its `LLM`.

    vLLM changes its process for good, so call this in a child that does nothing else.
    """
    import torch

    set_environment()
    # vLLM runs ninja, which pip puts beside Python.
    beside_python = str(Path(sys.executable).parent)
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), beside_python])
    if not torch.cuda.is_available():
        for name, value in CPU_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        options["enforce_eager"] = True
        # On a CPU the share is of all memory, and is only checked for being free.
        options["gpu_memory_utilization"] = 0.05
        options["kv_cache_memory_bytes"] = CPU_CACHE_BYTES
    from vllm import LLM

    return LLM(model, use_tqdm_on_load=False, **options)
