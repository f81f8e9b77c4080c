"""A tiny checkpoint of each fast architecture, and what its own forward pass makes of rollouts."""

import copy
import random
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from rollq.pipeline.models.tokens import Tokens
from tests import oracle, tiny
from tests.tiny import BOS, EOS, SHAPE, VOCABULARY, WINDOWED

TEMPERATURE = 0.7
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
YARN = ROPE | {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 8}
MROPE = {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1]}}
# Its last two layers take their keys and values from the first two.
GEMMA4 = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 4}
GEMMA4 |= {"layer_types": 2 * WINDOWED["layer_types"], "final_logit_softcapping": 2.0}
GEMMA4 |= {"global_head_dim": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4 |= {"use_bidirectional_attention": "vision", "initializer_range": 0.05}
GRANITE = {"logits_scaling": 3.0, "attention_multiplier": 0.2, "embedding_multiplier": 2.0}
QUIRKS = tiny.QUIRKS | {
    "cohere2": WINDOWED | {"logit_scale": 0.3},
    "exaone4": WINDOWED,
    "gemma4_text": GEMMA4 | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 32},
    "gemma4_unified_text": GEMMA4,
    "glm4_moe": EXPERTS | {"n_routed_experts": 4, "use_qk_norm": True},
    "gpt_oss": WINDOWED | EXPERTS | {"num_local_experts": 4, "rope_parameters": YARN},
    "granite": GRANITE,
    "granitemoe": GRANITE | EXPERTS | {"num_local_experts": 4},
    "ministral": WINDOWED,
    # It scales its queries up from position 8.
    "ministral3": {"sliding_window": 4, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},
    "olmo3": WINDOWED,
    "qwen2_5_vl_text": WINDOWED | MROPE | {"use_sliding_window": True},
    "qwen3_vl_moe_text": EXPERTS | MROPE | {"num_experts": 4},
    "qwen3_vl_text": MROPE,
}
# These text models exist only inside a wrapper, whose name lacks the "_text".
WRAPPED = {"qwen2_5_vl_text", "qwen3_vl_moe_text", "qwen3_vl_text"}
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
TOWER |= {"out_hidden_size": 32, "num_position_embeddings": 4, "deepstack_visual_indexes": []}


def varied_rollouts():
    """Shared and unshared prefixes, twins, prompts of 2 and 5 tokens, and an EOS in a prompt."""
    choose = random.Random(0).choices
    prompts = [[0, 5], [0, 5, EOS, 7, 8], [0, 9, 9, 4, 6, 6, 7, 5, 11], [3]]
    rollouts = [
        Tokens(prompt, [*choose([4, 5], k=3), *choose(range(len(VOCABULARY)), k=length), EOS])
        for prompt in prompts
        for length in (0, 3, 9)
    ]
    return [*rollouts, rollouts[1], Tokens([0, 5], [EOS])]


ROLLOUTS = varied_rollouts()


class Reference(NamedTuple):
    """A checkpoint, its model with eager attention in float32, and its results on `ROLLOUTS`."""

    folder: Path
    model: torch.nn.Module
    logprobs: torch.Tensor
    entropy: torch.Tensor
    gradients: dict[str, torch.Tensor]


def make_reference(folder, model_type, **changes):
    fields = SHAPE | {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    fields |= {"vocab_size": len(VOCABULARY)} | QUIRKS.get(model_type, {}) | changes
    fields = copy.deepcopy(fields)
    kind = AutoModelForCausalLM
    if model_type in WRAPPED:
        kind = AutoModelForImageTextToText
        fields = {"text_config": fields, "vision_config": dict(TOWER), "tie_word_embeddings": True}
        model_type = model_type.removesuffix("_text")
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **fields)
    model = kind.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        # Gemma 4 leaves the scale of scores to this norm. At 1 the softmax magnifies rounding.
        if model_type.startswith("gemma4") and "q_norm" in name:
            parameter.data *= len(parameter) ** -0.5
        # Rounded, so that a bfloat16 policy differs only by its arithmetic.
        parameter.data = parameter.data.bfloat16().float()
    model.save_pretrained(folder)

    tables = [oracle.distributions(model, r.prompt, r.response, TEMPERATURE) for r in ROLLOUTS]
    table = torch.cat(tables)
    logprobs = table[range(len(table)), [token for r in ROLLOUTS for token in r.response]]
    entropy = torch.distributions.Categorical(logits=table.detach()).entropy()
    loss_of(logprobs).backward()
    return Reference(folder, model, logprobs.detach().float(), entropy.float(), gradients_of(model))


def with_every_expert(model_type):
    """Returns the changes that send each token to all experts, so rounding cannot reroute it."""
    has_experts = any("experts" in name for name in QUIRKS.get(model_type, {}))
    return {"num_experts_per_tok": 4} if has_experts else {}


def loss_of(logprobs):
    return (logprobs * torch.linspace(-1, 2, len(logprobs))).mean()


def gradients_of(model):
    return {name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None}
