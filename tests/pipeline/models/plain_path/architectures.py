"""A tiny model of any architecture, on the plain path and as its own oracle."""

import copy
import sys

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from rollq.pipeline.models.devices import avoid_cudnn_attention
from rollq.pipeline.models.plain_path.policy import PlainPolicy, plain_attention
from tests.tiny import SHAPE, VOCABULARY

# Where these are installed, transformers calls their GPU kernels for the oracle on the CPU too.
for package in ("causal_conv1d", "fla", "mamba_ssm"):
    sys.modules.setdefault(package, None)

WINDOWED = ["sliding_attention", "full_attention"]
RECURRENT = ["linear_attention", "full_attention"]

# Each architecture takes those of these that it has.
SIZES = SHAPE | {"vocab_size": len(VOCABULARY), "pad_token_id": None, "is_decoder": True}
SIZES |= {"bos_token_id": 0, "eos_token_id": 1, "sliding_window": 4, "attention_chunk_size": 4}
SIZES |= {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2, "intermediate_size_mlp": 48}
SIZES |= {"decoder_layers": 2, "decoder_ffn_dim": 48, "decoder_attention_heads": 4}
# Experts.
SIZES |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4)
SIZES |= {"num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
SIZES |= dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16)
SIZES |= dict.fromkeys(["shared_intermediate_size", "moe_shared_expert_intermediate_size"], 16)
# Latent attention.
SIZES |= dict.fromkeys(["kv_lora_rank", "q_lora_rank", "v_head_dim"], 8)
SIZES |= dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim"], 8)
# Linear attention, and Mamba.
SIZES |= dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"], 8)
SIZES |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_num_heads": 4}
SIZES |= dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "mamba_d_head", "mamba_head_dim"], 8)
SIZES |= dict.fromkeys(["mamba_d_state", "ssm_state_size", "state_size"], 4)
SIZES |= {"mamba_d_ssm": 64, "mamba_chunk_size": 8, "chunk_size": 8, "n_groups": 1}
# Gemma's embeddings for each layer.
SIZES |= {"vocab_size_per_layer_input": len(VOCABULARY), "hidden_size_per_layer_input": 8}
SIZES |= {"num_kv_shared_layers": 0, "laurel_rank": 4}
# What a model does to its logits.
SIZES |= {"logit_scale": 0.3, "logits_scaling": 3.0, "lm_head_multiplier": 0.5}
SIZES |= {"final_logit_softcapping": 2.0}

QUIRKS = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere2": {"layer_types": WINDOWED},
    "electra": {"embedding_size": 16},
    "exaone4": {"layer_types": WINDOWED},
    "gemma2": {"attn_logit_softcapping": 0.5},
    "gemma4_text": {"layer_types": WINDOWED * 2, "num_hidden_layers": 4, "num_kv_shared_layers": 2},
    "granitemoehybrid": {"layer_types": RECURRENT},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": RECURRENT},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "olmo_hybrid": {"layer_types": RECURRENT},
    "qwen3_5_moe_text": {"layer_types": RECURRENT},
    "qwen3_5_text": {"layer_types": RECURRENT},
    "qwen3_next": {"layer_types": RECURRENT},
    # transformers holds its time step to this minimum in a whole pass, and not with a cache.
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"], "time_step_min": 1e-9}
    | {"num_key_value_heads": 4},
}


def make_config(model_type, **changes):
    kind = CONFIG_MAPPING[model_type]
    names = set(vars(kind())) | set(kind.attribute_map) | set(kind.__dataclass_fields__)
    fields = {name: value for name, value in SIZES.items() if name in names}
    if "kv_lora_rank" in fields:
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    return kind(**fields | QUIRKS.get(model_type, {}) | copy.deepcopy(changes))


def make_pair(model_type, device=None, trainable=True, **changes):
    """Returns a plain policy, and a float32 model on the CPU with the same weights."""
    avoid_cudnn_attention()
    # Else float32 convolutions may have only 10 bits.
    torch.backends.cudnn.allow_tf32 = False
    config = make_config(model_type, **changes)
    dtype = device.dtype if device else torch.float32
    torch.manual_seed(0)
    own = AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation="eager")
    # Rounded, so that a bfloat16 policy differs only by its arithmetic.
    own.load_state_dict({name: weight.to(dtype) for name, weight in own.state_dict().items()})
    model = AutoModelForCausalLM.from_config(
        config,
        attn_implementation=plain_attention(config),
        dtype=torch.float32 if trainable else dtype,
    )
    model.load_state_dict(own.state_dict())
    model.to(device.type if device else "cpu")
    return PlainPolicy(model, dtype, None, "it is asked to"), own.eval()
