"""Measures how much faster a hybrid decodes in one batch than one sequence at a time."""

import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ops.benchmark.measure import show
from rollq.pipeline.engines.interface import Request
from rollq.pipeline.engines.transformers_engine import TransformersEngine
from rollq.pipeline.models.devices import DTYPES, find_device, resolve_dtype
from rollq.pipeline.models.paths import policy_for
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.system.memory import Budget
from tests.pipeline.engines.rig import responses_to

SHAPE = {"vocab_size": 8192, "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
LINEAR_ATTENTION = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
LINEAR_ATTENTION |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
HYBRIDS = {
    "qwen3_5_text": LINEAR_ATTENTION,
    "lfm2": {"layer_types": ["conv", "conv", "conv", "full_attention"]},
}
PROMPT_LENGTHS = (20, 35, 50, 65)
ROLLOUTS_PER_PROMPT = 8
NEW_TOKENS = 24


def main(folder: Path, repeats: int) -> None:
    """Samples groups of rollouts for prompts of different lengths, from random weights."""
    generator = np.random.default_rng(0)
    prompts = [generator.integers(SHAPE["vocab_size"], size=length) for length in PROMPT_LENGTHS]
    requests = [
        Request(prompt, seed, NEW_TOKENS)
        for seed, prompt in enumerate(prompts * ROLLOUTS_PER_PROMPT)
    ]
    dtype = DTYPES[resolve_dtype("auto")]
    for model_type, changes in HYBRIDS.items():
        torch.manual_seed(0)
        config = AutoConfig.for_model(model_type, **SHAPE, **changes)
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        policy = policy_for(model.to(find_device()), dtype)
        _seconds(policy, requests[:2], at_once=2)  # Warms up.
        ratios = [
            _seconds(policy, requests, at_once=1) / _seconds(policy, requests, len(requests))
            for _ in range(repeats)
        ]
        show(f"{model_type}: speed of {len(requests)} rollouts at once, over one at a time", ratios)


def _seconds(policy: Policy, requests: list[Request], at_once: int) -> float:
    engine = TransformersEngine(lambda version: policy, str, Budget(at_once))
    started = time.perf_counter()
    responses_to(engine, requests)
    return time.perf_counter() - started
