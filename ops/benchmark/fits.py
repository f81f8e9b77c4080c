"""Counts the update's memory on fake tensors at real sizes, beside `rollq check`'s estimate."""

import tempfile
from pathlib import Path

from rollq.pipeline.preflight.fit.fitting import Fitting, Machine
from tests.fake_update import count_update
from tests.shapes import GB, LONG, PROMPT_TOKENS, inputs_of

GPU_BYTES = 80 * GB
# What `auto` means on a GPU.
ON_A_GPU = ["model.dtype=bfloat16", "train.micro_batch_tokens=16384"]
LORA = "lora.rank=16"
# The model, its ranks, and the settings that are not the defaults.
CASES = [
    ("Qwen3-1.7B", 1, []),
    ("Qwen3-8B", 1, [LORA]),
    ("Qwen3-8B", 4, []),
    ("Qwen3-1.7B", 1, ["train.activation_checkpointing=false"]),
    ("Qwen3-30B-A3B", 8, []),
]


def main(folder: Path, repeats: int) -> None:
    """Prints a row for each case, with rollouts of 16,384 tokens. Counts need no repeats."""
    for name, ranks, settings in CASES:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            inputs = inputs_of(Path(scratch), name, LONG, *ON_A_GPU, *settings)
            counts = count_update(inputs, PROMPT_TOKENS, GPU_BYTES, ranks)
            machine = Machine(ranks, GPU_BYTES, "bfloat16", "vllm")
            needs = Fitting(inputs, machine, PROMPT_TOKENS).needs
        estimate = needs.update(ranks).peak_bytes
        layers = len(needs.footprint.sizes.layers)
        label = ", ".join([name, *settings, f"{ranks} ranks" if ranks > 1 else "1 GPU"])
        print(
            f"| {label} | {counts.peak_bytes / GB:.1f} GB counted, {estimate / GB:.1f} estimated "
            f"({estimate / counts.peak_bytes - 1:+.0%}); checkpointing "
            f"{'on' if counts.checkpoints_activations else 'off'}; attention calls a layer: "
            f"{counts.attention_forwards / layers:g} forward, "
            f"{counts.attention_backwards / layers:g} backward |",
            flush=True,
        )
