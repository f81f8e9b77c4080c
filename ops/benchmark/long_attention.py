"""Measures the fast path at 16,384 tokens on a CPU, against the model's own causal forward pass."""

import functools
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from ops.benchmark.measure import show
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.models.tokens import Tokens
from rollq.pipeline.models.weights.loading import load_policy

TOKENS = 16_384
# Narrow, so that attention is nearly all of the work and nothing else hides its cost.
SHAPE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "vocab_size": 256}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
# The length of the prompt and the number of responses, which share the rest of the tokens.
CASES = {
    "one rollout": (128, 1),
    "2 rollouts that share 8,192 tokens": (8192, 2),
    "128 rollouts that share 8,192 tokens": (8192, 128),
}


class Cost(NamedTuple):
    """What one forward and backward pass takes."""

    seconds: float
    kept_bytes: int
    peak_bytes: int


def main(folder: Path, repeats: int) -> None:
    """Shows each case's cost over that of the model itself on one sequence of as many tokens."""
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3", **SHAPE)
    own = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").eval()
    own.save_pretrained(folder)
    policy = load_policy(str(folder), torch.float32, device=torch.device("cpu"))
    ids = torch.randint(config.vocab_size, (1, TOKENS))
    ratios: dict[str, list[np.ndarray]] = {name: [] for name in CASES}
    for _ in range(repeats):
        baseline = _cost(lambda: own(ids, labels=ids, use_cache=False).loss)
        for name, case in CASES.items():
            cost = _cost(functools.partial(_loss, policy, _rollouts(*case)))
            ratios[name].append(np.divide(cost, baseline))
    for name, readings in ratios.items():
        seconds, kept, peak = np.transpose(readings)
        show(f"{name}: time, over the model's own", seconds)
        show(f"{name}: memory kept for the backward pass, over the model's own", kept)
        show(f"{name}: peak memory, over the model's own", peak)


def _rollouts(prompt_length: int, count: int) -> list[Tokens]:
    draw = functools.partial(np.random.default_rng(0).integers, 0, SHAPE["vocab_size"])
    prompt = draw(prompt_length)
    # A response's first token sets it apart, and the model does not run on its last.
    length = (TOKENS - prompt_length) // count
    return [Tokens(prompt, [first, *draw(length)]) for first in range(count)]


def _loss(policy: Policy, rollouts: list[Tokens]) -> Tensor:
    return -policy.score(rollouts, temperature=1.0).logprobs.mean()


def _cost(forward: Callable[[], Tensor]) -> Cost:
    with _LiveBytes() as memory:
        started = time.perf_counter()
        loss = forward()
        kept = sum(memory.sizes.values())
        loss.backward()
        return Cost(time.perf_counter() - started, kept, memory.peak)


class _LiveBytes(TorchDispatchMode):
    """Follows the storage of every tensor that an operator returns, until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.peak = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        results = operator(*arguments, **(options or {}))
        for result in tree_leaves(results):
            if isinstance(result, Tensor):
                self.sizes[result.untyped_storage()] = result.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.sizes.values()))
        return results
