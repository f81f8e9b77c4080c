"""The memory estimate, against a count of rollq's own update on fake tensors."""

import pytest

from rollq.pipeline.models.footprint.passes import Footprint
from rollq.pipeline.models.footprint.sizes import measure_job
from tests.fake_update import count_update
from tests.shapes import GB, LONG, PROMPT_TOKENS, inputs_of

LAYERS = 2
# With so few layers, a real vocabulary's logits would hide them.
SMALL_VOCABULARY = 1024


@pytest.mark.parametrize(
    ("name", "ranks", "settings", "vocabulary"),
    [
        ("Qwen3-1.7B", 1, [], 151936),
        ("Qwen3-1.7B", 1, [], SMALL_VOCABULARY),
        ("Qwen3-8B", 1, ["lora.rank=16"], SMALL_VOCABULARY),
        ("Qwen3-30B-A3B", 1, [], SMALL_VOCABULARY),
        ("Qwen3-30B-A3B", 4, ["train.activation_checkpointing=true"], SMALL_VOCABULARY),
    ],
)
def test_16384_tokens_take_one_attention_call_a_pass_and_about_the_estimate(
    tmp_path, name, ranks, settings, vocabulary
):
    settings = [LONG, "model.dtype=bfloat16", "train.micro_batch_tokens=16384", *settings]
    inputs = inputs_of(tmp_path, name, *settings, num_hidden_layers=LAYERS, vocab_size=vocabulary)
    counts = count_update(inputs, PROMPT_TOKENS, 80 * GB, ranks)
    forward_passes = 2 if counts.checkpoints_activations else 1
    assert counts.attention_forwards == forward_passes * LAYERS
    assert counts.attention_backwards == LAYERS
    footprint = Footprint(inputs.job, measure_job(inputs), 80 * GB)
    estimate = footprint.update_bytes(16384, ranks, checkpointing=counts.checkpoints_activations)
    assert estimate == pytest.approx(counts.peak_bytes, rel=0.25)


def test_only_a_hybrids_attention_layers_have_a_cache(tmp_path):
    inputs = inputs_of(tmp_path, "hybrid", "model.dtype=bfloat16")
    footprint = Footprint(inputs.job, measure_job(inputs), 80 * GB)
    # One layer, with a key and a value of 4 heads of 128 numbers.
    assert footprint.cache_bytes(1000, beyond_window=0) == 1000 * 2 * 4 * 128 * 2
    assert footprint.recurrent_state_bytes() > 0
