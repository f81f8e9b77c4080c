"""Tiny checkpoints as today's model families ship: multimodal, with experts, and quantised."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.tiny import BOS, EOS, SHAPE, VOCABULARY, WINDOWED, make_model, make_tokenizer

TOWER = {"hidden_size": 16, "intermediate_size": 16}
SIGLIP = TOWER | {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
# Each wrapper's changes to the text model, and its vision tower.
WRAPPERS = {
    "gemma3": (WINDOWED, SIGLIP),
    "gemma4": (
        WINDOWED | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 32},
        TOWER
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
        | {"head_dim": 8, "position_embedding_size": 8},
    ),
    "llava": ({"model_type": "llama"}, SIGLIP | {"model_type": "clip_vision_model"}),
    "qwen3_5": (
        LINEAR_ATTENTION,
        TOWER | {"depth": 1, "num_heads": 2, "patch_size": 2, "num_position_embeddings": 4},
    ),
}
PROCESSOR_FILE = "preprocessor_config.json"
# The numbers that MXFP4's 16 codes stand for.
FP4_VALUES = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def make_wrapper(folder, model_type, **changes):
    """Saves a multimodal model, whose text model has the changes."""
    quirks, vision = WRAPPERS[model_type]
    tokens = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    text = SHAPE | tokens | {"vocab_size": len(VOCABULARY)} | quirks | changes
    if model_type == "qwen3_5":
        vision = vision | {"out_hidden_size": text["hidden_size"]}
    parts = {"text_config": text, "vision_config": dict(vision), "mm_tokens_per_image": 4}
    tied = text["tie_word_embeddings"]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, tie_word_embeddings=tied, **parts)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    (folder / PROCESSOR_FILE).write_text('{"do_resize": true}')
    return folder


def make_mixture(folder, model_type, **changes):
    if model_type == "gpt_oss":
        experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
        changes = WINDOWED | experts | {"tie_word_embeddings": False} | changes
    return make_model(folder, model_type, **changes)


def load_wrapper(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager").eval()


def tensors_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def rewrite(folder, tensors=None, **config):
    """Replaces a checkpoint's tensors, and changes keys of its config.json."""
    if tensors:
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config_of(folder) | config))
    return folder


def add_extra_head(folder):
    """Adds a head for further tokens, which transformers does not load."""
    return rewrite(folder, tensors_in(folder) | {"mtp.fc.weight": torch.randn(8, 8).bfloat16()})


def to_fp8(folder, block=20):
    """Quantises a checkpoint a block at a time, and returns the weights that it then stands for."""
    stored = tensors_in(folder)
    plain = dict(stored)
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        rows = [row.split(block, 1) for row in stored[name].split(block)]
        scales = torch.tensor([[piece.abs().max() / 448 for piece in row] for row in rows])
        each = torch.kron(scales, torch.ones(block, block))
        each = each[: stored[name].shape[0], : stored[name].shape[1]]
        stored[name] = (stored[name] / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales
        plain[name] = stored[name].float() * each
    settings = {"quant_method": "fp8", "weight_block_size": [block, block]}
    rewrite(folder, stored, quantization_config=settings)
    return plain


def to_mxfp4(folder):
    """Gives gpt-oss random experts in MXFP4, and returns the weights that it then stands for."""
    stored = tensors_in(folder)
    plain = dict(stored)
    torch.manual_seed(0)
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-6, -3, (experts, outputs, inputs // 32))
        stored[f"{name}_blocks"] = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        stored[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
        values = torch.tensor(FP4_VALUES)[codes] * 2.0 ** exponents[..., None]
        plain[name] = values.flatten(2).transpose(1, 2)
    rewrite(folder, stored, quantization_config={"quant_method": "mxfp4"})
    return plain


def assert_logprobs(rows, model, column="logprobs", within=1e-4):
    """Compares a column of some rollouts with a model's own forward pass."""
    for row in rows:
        ids = torch.tensor([row["prompt_ids"] + row["response_ids"]], device=model.device)
        with torch.no_grad():
            table = model(ids).logits[0, len(row["prompt_ids"]) - 1 : -1].double().log_softmax(-1)
        expected = table.cpu()[range(len(table)), row["response_ids"]]
        assert (torch.tensor(row[column]) - expected).abs().max() < within


def make_router_with_bias(folder):
    """Makes a DeepSeek-V3 whose routers pick other experts if their bias is rounded to bfloat16."""
    attention = {"q_lora_rank": 8, "kv_lora_rank": 8, "num_key_value_heads": 4}
    heads = {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    routing = {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
    model = make_model(folder, "deepseek_v3", **attention, **heads, **experts, **routing)
    tensors = tensors_in(model)
    for name, tensor in tensors.items():
        if name.endswith("e_score_correction_bias"):
            tensor.copy_(torch.tensor([256, 256, 256.9, 256.9]))
    return rewrite(model, tensors)
