"""Jobs on models of real sizes that have a configuration and no weights."""

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from rollq.pipeline.inputs import Findings, Inputs, ModelFindings
from rollq.pipeline.models.weights.loading import empty_model
from rollq.schemas.job_file import load_job
from tests.tiny import make_tokenizer, write_job


def _shape(model_type, width, layers, heads, key_heads, *, tied=False, **more):
    return {
        "model_type": model_type,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": 128,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": tied,
        **more,
    }


EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
SHAPES = {
    "Qwen3-1.7B": _shape("qwen3", 2048, 28, 16, 8, tied=True, intermediate_size=6144),
    "Qwen3-8B": _shape("qwen3", 4096, 36, 32, 8, intermediate_size=12288),
    "Qwen3-30B-A3B": _shape("qwen3_moe", 2048, 48, 32, 4, **EXPERTS),
    # Three of its four layers have linear attention.
    "hybrid": _shape("qwen3_5_text", 2048, 4, 16, 4, tied=True, intermediate_size=6144),
}
PROMPT_TOKENS = 256
# So that a rollout has 16,384 tokens.
LONG = f"generate.max_new_tokens={16384 - PROMPT_TOKENS}"
GB = 10**9


def keep_only_names(model):
    """Gives a model's folder a file that names each weight, and has no number."""
    names = {name: torch.empty(0) for name, _ in empty_model(model).named_parameters()}
    save_file(names, model / "model.safetensors")


def write_shape(folder, name):
    """Writes a job on a shape that passes the checks at submit, and returns its file."""
    job = _write_job(folder, name)
    keep_only_names(folder / "model")
    return job


def _write_job(folder, name, **changes):
    model = folder / "model"
    AutoConfig.for_model(**SHAPES[name] | changes).save_pretrained(model)
    make_tokenizer().save_pretrained(model)
    return write_job(folder, model)


def inputs_of(folder, name, *overrides, **changes):
    """Makes the inputs of a job on a shape, as far as they are needed to size it."""
    inputs = Inputs(load_job(_write_job(folder, name, **changes), overrides), folder)
    inputs.train_file.parent.mkdir(exist_ok=True)
    inputs.write_findings(Findings(model=ModelFindings()))
    return inputs
