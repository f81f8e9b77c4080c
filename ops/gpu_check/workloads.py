"""What the benchmark trains on: a model with random weights, and steps of random rollouts."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from tests.tiny import BOS, EOS, make_tokenizer

# Dense bfloat16 TFLOP/s by NVIDIA's data sheets, by a pattern for the name. The first match counts.
PEAK_TFLOPS = {"H[12]00 NVL": 835, "H100 PCIe": 756, "H[12]00": 989, r"A100\b": 312}
TIMED_STEPS = 2


@dataclass(frozen=True)
class Size:
    name: str
    shape: dict[str, int]
    # Of a rollout, with its prompt.
    lengths: tuple[int, ...]


QWEN3_1_7B = Size(
    "Qwen3-1.7B's shape",
    {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
    },
    (1024, 4096, 16384),
)
TINY = Size(
    "a tiny Qwen3",
    {
        "hidden_size": 64,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "vocab_size": 512,
    },
    (32, 128, 512),
)


class Step(NamedTuple):
    """Rollouts of one length, in groups of two that share a prompt and have rewards 0 and 1."""

    # [rollouts, length]
    ids: torch.Tensor
    prompt_length: int

    @property
    def length(self) -> int:
        return self.ids.shape[1]

    @property
    def rewards(self) -> torch.Tensor:
        return torch.arange(len(self.ids)) % 2


class Timing(NamedTuple):
    """What one trainer took for a step, and what it computed."""

    seconds: float
    # None on a CPU.
    peak_bytes: int | None
    grad_norm: float


def write_model(size: Size, folder: Path, device: torch.device) -> Path:
    tokens = {"bos_token_id": BOS, "eos_token_id": EOS, "max_position_embeddings": 40960}
    config = Qwen3Config(**size.shape, **tokens, tie_word_embeddings=True)
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_step(size: Size, length: int) -> Step:
    """Makes a step of as many tokens as two of the longest rollouts have.

    The prompts are short, so rollq gains next to nothing from running a shared prefix once.
    """
    rollouts = 2 * max(size.lengths) // length
    prompt_length = min(size.lengths) // 16
    generator = torch.Generator().manual_seed(length)
    ids = torch.randint(size.shape["vocab_size"], (rollouts, length), generator=generator)
    ids[1::2, :prompt_length] = ids[::2, :prompt_length]
    return Step(ids, prompt_length)


def time_steps(train: Callable[[], float], device: torch.device) -> Timing:
    """Times a function that makes an update and returns its gradient's norm.

    The first call is not timed: it makes AdamW's state, and the second may have to fit beside that.
    """
    on_gpu = device.type == "cuda"
    grad_norm = train()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    seconds = min(_seconds_of(train, device) for _ in range(TIMED_STEPS))
    return Timing(seconds, torch.cuda.max_memory_allocated() if on_gpu else None, grad_norm)


def flops_of(size: Size, step: Step) -> float:
    """Counts a step's forward and backward products, with causal attention and no recomputation."""
    shape = size.shape
    width = shape["hidden_size"]
    queries = shape["num_attention_heads"] * shape["head_dim"]
    keys = shape["num_key_value_heads"] * shape["head_dim"]
    layer_weights = width * (2 * queries + 2 * keys + 3 * shape["intermediate_size"])
    # A token attends to half of the others on average, in two products.
    layer_attention = queries * step.length
    layers = shape["num_hidden_layers"] * (layer_weights + layer_attention)
    return 6 * (layers + width * shape["vocab_size"]) * step.ids.numel()


def peak_flops(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """Returns a device's most FLOP/s, and where that figure is from."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    for pattern, tflops in PEAK_TFLOPS.items():
        if re.search(pattern, name) and "MIG" not in name:
            return tflops * 1e12, "the card's data sheet"
    side = 8192 if device.type == "cuda" else 512
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    seconds = min(_seconds_of(lambda: matrix @ matrix, device) for _ in range(5))
    return 2 * side**3 / seconds, "the best of five large matrix products"


def _seconds_of(work: Callable[[], object], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started
