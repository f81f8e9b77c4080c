"""vLLM follows the trainer on multimodal, mixture-of-experts and quantised checkpoints."""

import contextlib
import shutil

import numpy as np
import pytest
import torch

from rollq.pipeline.engines.interface import Request
from rollq.pipeline.engines.vllm_engine import VllmEngine
from rollq.pipeline.versions import Version
from tests.drivers import gather, train
from tests.pipeline.engines.rig import responses_to
from tests.pipeline.models import families
from tests.tiny import FOR_VLLM, make_model, write_job

pytestmark = pytest.mark.vllm


def job_for(folder, model):
    return write_job(
        folder,
        model,
        rewards=[{"type": "regex", "pattern": "a"}],
        generate={"engine": "vllm", "temperature": 0.8},
        algorithm={"beta": 0.01},
        train={"learning_rate": 3e-3},
    )


def assert_sampler_follows(job, *overrides):
    finished = train(job, "model.dtype=float32", "unit.attempts=1", *overrides)
    assert min(finished.metric("logprob/kl")[1:]) > 0.005
    assert max(finished.metric("logprob/sampler_gap_max")) < 1e-3


def test_a_multimodal_model_with_all_weights_trained(tmp_path):
    model = families.make_wrapper(tmp_path / "model", "gemma3", **FOR_VLLM)
    assert_sampler_follows(job_for(tmp_path, model))


def test_a_mixture_of_experts_from_fp8_with_an_adapter_on_four_bits(tmp_path):
    model = make_model(tmp_path / "model", "qwen3_moe", moe_intermediate_size=64, **FOR_VLLM)
    families.to_fp8(model)
    assert_sampler_follows(job_for(tmp_path, model), "lora={}", "model.quantize=nf4")


def test_a_mixture_of_experts_with_all_weights_trained(tmp_path):
    model = make_model(tmp_path / "model", "qwen3_moe", moe_intermediate_size=64, **FOR_VLLM)
    assert_sampler_follows(job_for(tmp_path, model))


def test_gpt_oss_with_all_weights_trained(tmp_path):
    model = families.make_mixture(tmp_path / "model", "gpt_oss", **FOR_VLLM)
    families.to_mxfp4(model)
    assert_sampler_follows(job_for(tmp_path, model), "train.steps=2")


@pytest.mark.parametrize("lora", ["null", "{}"], ids=["full", "lora"])
def test_a_model_that_vllm_runs_through_transformers(tmp_path, lora):
    model = make_model(tmp_path / "model", "smollm3", **FOR_VLLM)
    assert_sampler_follows(job_for(tmp_path, model), f"lora={lora}", "train.steps=2")


def test_an_engine_starts_on_a_multimodal_version_with_a_float32_head(tmp_path):
    model = families.make_wrapper(tmp_path / "model", "gemma3", **FOR_VLLM)
    # With no layer's output, vLLM and transformers have the same hidden states to the bit.
    tensors = families.tensors_in(model)
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor.zero_()
    folder = families.rewrite(shutil.copytree(model, tmp_path / "version"), tensors)
    (folder / families.PROCESSOR_FILE).unlink()
    inputs = gather(job_for(tmp_path, model), "model.dtype=bfloat16", "model.head_dtype=float32")
    version = Version(1, "1", lambda: contextlib.nullcontext(folder))
    prompts = [[token] for token in range(4, 16)]
    with contextlib.closing(VllmEngine(inputs)) as engine:
        requests = [Request(prompt, seed, max_new_tokens=1) for seed, prompt in enumerate(prompts)]
        responses = responses_to(engine, requests, version)
    own = families.load_wrapper(folder).bfloat16()
    hidden = own.get_decoder()(torch.tensor(prompts)).last_hidden_state[:, 0]
    tokens = [int(response.token_ids[0]) for response in responses]
    found = np.array([response.logprobs[0] for response in responses])

    def gap(logits):
        expected = logits.float().log_softmax(-1)[range(len(tokens)), tokens]
        return np.abs(found - expected.detach().numpy()).max()

    assert gap(hidden.float() @ own.lm_head.weight.float().T) < gap(own.lm_head(hidden)) / 10
