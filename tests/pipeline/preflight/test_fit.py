"""Where jobs of real sizes are placed, and what is advised for those that do not fit."""

import pytest

from rollq.pipeline.preflight.fit.fitting import Fitting, Machine, describe_shortfall
from tests.shapes import GB, LONG, PROMPT_TOKENS, inputs_of
from tests.tiny import make_classifier

SHORT = "generate.max_new_tokens=1024"
LORA = "lora.rank=16"


def fit_of(folder, name, gpus, *overrides, gb=80):
    inputs = inputs_of(folder, name, "train.prompts_per_step=128", *overrides)
    return Fitting(inputs, Machine(gpus, gb * GB, "bfloat16", "vllm"), PROMPT_TOKENS).fit()


@pytest.mark.parametrize(
    ("name", "gpus", "overrides", "expected"),
    [
        ("Qwen3-1.7B", 1, [LONG], "0"),
        ("Qwen3-8B", 1, [LONG, LORA], "0"),
        ("Qwen3-1.7B", 4, [LONG], "01 2 3"),
        ("Qwen3-8B", 4, [LONG], "012 3"),
        ("Qwen3-8B", 8, [LONG], "0123 4 5 6 7"),
        ("Qwen3-30B-A3B", 4, [LONG, LORA], "01 2 3"),
    ],
)
def test_the_update_gets_the_gpus_that_it_needs_and_the_others_sample(
    tmp_path, name, gpus, overrides, expected
):
    fit = fit_of(tmp_path, name, gpus, *overrides)
    assert (fit.fits, fit.changes) == (True, [])
    assert " ".join("".join(map(str, worker.gpus)) for worker in fit.workers) == expected


@pytest.mark.parametrize(
    ("length", "in_turns"), [("generate.max_new_tokens=64", False), (LONG, True)]
)
def test_vllm_and_the_trainer_take_turns_only_if_they_must(tmp_path, length, in_turns):
    (worker,) = fit_of(tmp_path, "Qwen3-1.7B", 1, length, "train.micro_batch_tokens=2048").workers
    assert (worker.fits, worker.takes_turns) == (True, in_turns)


@pytest.mark.parametrize(
    ("name", "gpus", "gb", "settings", "expected"),
    [
        ("Qwen3-8B", 2, 80, [LONG], LORA),
        ("Qwen3-1.7B", 1, 80, [LONG, "train.activation_checkpointing=false"], "max_new_tokens"),
        ("Qwen3-8B", 1, 16, [SHORT], f"{LORA} model.quantize=nf4 generate.engine=transformers"),
    ],
)
def test_each_change_that_is_advised_makes_the_job_fit(
    tmp_path, name, gpus, gb, settings, expected
):
    fit = fit_of(tmp_path, name, gpus, *settings, gb=gb)
    assert not fit.fits
    assert expected in describe_shortfall(fit)
    for change in fit.changes:
        if change.endswith(" GPUs"):
            assert fit_of(tmp_path, name, int(change.split()[0]), *settings, gb=gb).fits
        else:
            assert fit_of(tmp_path, name, gpus, *settings, *change.split(), gb=gb).fits


def test_a_tiny_model_gets_what_vllm_needs(tmp_path):
    shape = {"num_hidden_layers": 1, "head_dim": 8, "max_position_embeddings": 512}
    inputs = inputs_of(tmp_path, "Qwen3-1.7B", **shape)
    assert Fitting(inputs, Machine(1, 80 * GB, "bfloat16", "vllm"), PROMPT_TOKENS).fit().fits


@pytest.mark.parametrize(
    "key", ["generate.max_new_tokens", "eval.max_new_tokens", "data.max_prompt_tokens"]
)
def test_vllm_needs_room_for_the_longest_rollout_even_in_sliding_windows(tmp_path, key):
    windows = {"use_sliding_window": True, "sliding_window": 128, "max_window_layers": 0}
    settings = [LORA, "data.eval_split=0.5", "generate.micro_batch_size=1"]

    def needs_with(*overrides):
        inputs = inputs_of(tmp_path, "Qwen3-8B", *settings, *overrides, **windows)
        return Fitting(inputs, Machine(1, 80 * GB, "bfloat16", "vllm"), PROMPT_TOKENS).needs

    short = needs_with("generate.max_new_tokens=1")
    long = needs_with("generate.max_new_tokens=1", f"{key}=16384")
    # 36 layers, each with a key and a value of 8 heads of 128 numbers.
    cache_bytes = 16384 * 36 * 2 * 8 * 128 * 2
    more = long.least_vllm_bytes() - short.least_vllm_bytes()
    assert more == pytest.approx(cache_bytes, rel=0.02)
    assert long.vllm_share() * 80 * GB > long.least_vllm_bytes()


def test_a_reference_model_that_does_not_fit_beside_the_sampler_is_found(tmp_path):
    settings = [SHORT, "algorithm.beta=0.1", "train.recompute=separate"]
    fit = fit_of(tmp_path, "Qwen3-30B-A3B", 16, *settings)
    assert [worker.fits for worker in fit.workers[:2]] == [True, False]
    assert "algorithm.beta=0" in fit.changes


def test_the_fused_plan_has_the_reference_model_on_the_ranks_and_not_on_the_samplers(tmp_path):
    settings = [SHORT, "train.activation_checkpointing=true"]
    without = fit_of(tmp_path, "Qwen3-8B", 8, *settings)
    with_reference = fit_of(tmp_path, "Qwen3-8B", 8, *settings, "algorithm.beta=0.1")
    pairs = zip(without.workers, with_reference.workers, strict=True)
    on_a_rank, *on_samplers = (more.peak_bytes - less.peak_bytes for less, more in pairs)
    # 8.2 billion weights of 2 bytes, over 4 ranks.
    assert on_a_rank == pytest.approx(4.1 * GB, rel=0.01)
    assert on_samplers == [0] * 4


def test_a_reward_model_counts_on_the_gpu_that_it_is_on(tmp_path):
    make_classifier(tmp_path / "rewards" / "0")
    reward = "rewards=[{type: model, model: a/b, engine: vllm, gpu_memory_utilization: 0.25}]"
    alone = fit_of(tmp_path, "Qwen3-1.7B", 4, SHORT, reward).workers[-1]
    assert (alone.stages, alone.gpus, alone.peak_bytes) == (["reward"], [3], 20 * GB)
    beside = fit_of(tmp_path, "Qwen3-1.7B", 2, LONG, reward).workers[-1]
    assert (beside.stages, beside.fits) == (["generate", "logprob", "reward"], True)
