"""What only vLLM does, and whole jobs on it."""

import json
from pathlib import Path

import pytest
import torch

from rollq.pipeline.engines.vllm_engine import VllmEngine
from tests.drivers import train
from tests.pipeline.engines.rig import Rig
from tests.processes.forking import forked_rollq
from tests.tiny import FOR_VLLM, make_model, write_job

pytestmark = pytest.mark.vllm

LONG_PROMPTS = [{"prompt": "bcdefgh0123" * 13 + end} for end in ("c", "dd", "e f", "12")]


@pytest.mark.usefixtures("own_home")
@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
def test_sampler_and_trainer_agree_through_a_job_on_celery(tmp_path, lora):
    job = write_job(
        tmp_path,
        make_model(tmp_path / "model", **FOR_VLLM),
        LONG_PROMPTS,
        generate={"engine": "vllm", "temperature": 0.8, "top_k": 10},
        algorithm={"beta": 0.01},
        lora=lora,
        train={"steps": 4, "learning_rate": 3e-3},
    )
    evaluation = ["data.eval=train.jsonl", "eval={every: 2, temperature: 0}", "model.dtype=float32"]
    result = forked_rollq("run", job, *evaluation, "--no-ui", "--out", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    assert "inline" not in result.stderr
    first, *steps = map(json.loads, (tmp_path / "out/metrics.jsonl").read_text().splitlines())
    assert "eval/reward_mean" in first
    assert min(step["logprob/kl"] for step in steps[1:]) > 0.005
    assert max(step["logprob/sampler_gap_max"] for step in steps) < 1e-3
    assert [s["update/importance_weight"] for s in steps] == pytest.approx([1] * 4, abs=1e-3)
    assert "engine: vllm" in (tmp_path / "out/job.yaml").read_text()


@pytest.mark.fresh_children
def test_two_ranks_load_new_weights(tmp_path):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs, or none")
    rig = Rig(tmp_path, "vllm", tensor_parallel_size=2)
    with rig.job_stages:
        rig.assert_logprobs(rig.own)
        version, own = rig.new_version(1)
        rig.assert_logprobs(own, version)


def test_an_engine_that_ran_out_of_memory_starts_again_smaller(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    rig = Rig(tmp_path, "vllm", micro_batch_size=4)
    with rig.job_stages:
        rig.job_stages.engine.server = "tests.vllm.cramped_server"
        version, own = rig.new_version(1)
        rig.assert_logprobs(own, version)
        assert (rig.job_stages.engine.budget.size, rig.job_stages.engine.budget.splits) == (2, 1)


@pytest.mark.gpu
def test_a_gpu_is_shared_by_turns_and_auto_picks_vllm(tmp_path):
    job = write_job(tmp_path, make_model(tmp_path / "model", **FOR_VLLM), LONG_PROMPTS)
    finished = train(job, "generate.gpu_memory_utilization=0.9", "train.learning_rate=1e-3")
    assert finished.state.runtime.engine == "vllm"
    assert max(finished.metric("logprob/sampler_gap_mean")) < 0.05


def test_the_engine_starts_on_later_units_and_gives_each_its_own_responses(tmp_path, monkeypatch):
    unfinished_counts = []
    take = VllmEngine.take

    def spy(engine):
        unfinished_counts.append(len(engine._unsent) + len(engine._sent))
        return take(engine)

    monkeypatch.setattr(VllmEngine, "take", spy)
    sizes = {"engine": "vllm", "prompts_per_batch": 1, "micro_batch_size": 8}
    job = write_job(tmp_path, make_model(tmp_path / "model", **FOR_VLLM), generate=sizes)
    together = train(job, "train.steps=1", "model.dtype=float32").rollouts()
    assert 8 <= max(unfinished_counts) < 12
    unfinished_counts.clear()
    apart = train(
        job, "train.steps=1", "model.dtype=float32", "generate.prompts_per_batch=4"
    ).rollouts()
    assert max(unfinished_counts) == 16
    for ours, theirs in zip(together, apart, strict=True):
        assert ours["response_ids"] == theirs["response_ids"]
        assert ours["sampler_logprobs"] == pytest.approx(ours["logprobs"], abs=1e-3)
