"""Tiny real models, and jobs for them."""

import json
import textwrap

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

SPECIAL = ["<s>", "</s>", "<end>", "<think>"]
VOCABULARY = [*SPECIAL, *"abcdefgh0123 :", "ab"]
BOS, EOS, END, THINK = range(4)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ {'system': '0', 'user': '1', 'assistant': '2'}[m.role] }}:{{ m.content }}</s>"
    "{% endfor %}{% if add_generation_prompt %}2:{% endif %}"
)

SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 128,
    # Large enough for attention to matter: with the default a wrong mask would barely show.
    "initializer_range": 0.2,
    "tie_word_embeddings": True,
}
# vLLM's CPU kernels have no smaller heads, and its prefix cache has blocks of 128 tokens.
FOR_VLLM = {"hidden_size": 128, "head_dim": 32, "max_position_embeddings": 256}
FOR_VLLM |= {"intermediate_size": 64, "initializer_range": 0.08}
WINDOWED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
QUIRKS = {
    "gemma2": WINDOWED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": WINDOWED,
    "mistral": {"sliding_window": 4},
    "mixtral": {"sliding_window": 4, "num_local_experts": 4},
    "phi3": {"sliding_window": 4},
    "qwen2": WINDOWED | {"use_sliding_window": True},
    "qwen3": WINDOWED | {"use_sliding_window": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"sliding_window": 4, "use_sliding_window": True},
    "smollm3": WINDOWED | {"use_sliding_window": True, "no_rope_layers": [0, 1]},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}

REWARDS = """
def share_of_a(completions, **unused):
    return [completion.count("a") / 8 for completion in completions]
"""
PROMPTS = ["bcd", "bce", "h", "fg fg 12", "cc", "d e", "3210", "gh"]


def ids(*tokens):
    return [VOCABULARY.index(token) for token in tokens]


def make_tokenizer(chat_template=None, tokens=VOCABULARY):
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=SPECIAL[2:],
        chat_template=chat_template,
    )


def make_model(folder, model_type="llama", chat_template=None, generation=None, **changes):
    tokens = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    fields = SHAPE | tokens | {"vocab_size": len(VOCABULARY)} | QUIRKS.get(model_type, {}) | changes
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **fields))
    model.save_pretrained(folder)
    make_tokenizer(chat_template).save_pretrained(folder)
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def make_byte_model(folder):
    """With a token for every byte, so that any text survives its tokenizer."""
    make_model(folder, vocab_size=260)
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    return folder


def make_classifier(folder, model_type="llama", chat_template=None, labels=("score",), **changes):
    """With a tokenizer of its own, in which every letter has another id than for the policy."""
    fields = SHAPE | {"vocab_size": len(VOCABULARY), "pad_token_id": None} | changes
    fields |= {"id2label": dict(enumerate(labels)), "bos_token_id": BOS, "eos_token_id": EOS}
    torch.manual_seed(1)
    config = AutoConfig.for_model(model_type, **fields)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer = make_tokenizer(chat_template, [*SPECIAL, *reversed(VOCABULARY[len(SPECIAL) :])])
    tokenizer.save_pretrained(folder)
    return folder


def write_job(folder, model, rows=None, code=REWARDS, **sections):
    """A job file whose sections are the defaults below, updated with those given."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = rows or [{"prompt": prompt} for prompt in PROMPTS]
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "rewards.py").write_text(textwrap.dedent(code))
    job = {
        "model": {"path": str(model)},
        "data": {"train": "train.jsonl"},
        "rewards": [python_reward("share_of_a")],
        "generate": {"rollouts_per_prompt": 4, "max_new_tokens": 8},
        "train": {"steps": 3, "prompts_per_step": 4, "learning_rate": 1e-2},
    }
    for name, value in sections.items():
        job[name] = job.get(name, {}) | value if isinstance(value, dict) else value
    (folder / "tiny.json").write_text(
        json.dumps({name: value for name, value in job.items() if value is not None})
    )
    return folder / "tiny.json"


def python_reward(function, **options):
    return {"type": "python", "function": f"rewards.py:{function}", **options}
