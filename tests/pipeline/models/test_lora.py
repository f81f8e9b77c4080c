import contextlib

import peft
import pytest
import torch
from safetensors.torch import load_file

from rollq import Client, InputError
from rollq.pipeline.models import adapters
from rollq.pipeline.versions import START, Version
from tests import oracle
from tests.drivers import Stages, gather, submit_inline, train
from tests.tiny import make_model, write_job


@pytest.fixture
def adapter(tmp_path, model):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    peft.get_peft_model(oracle.load(model), config).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def with_adapter(model, folder):
    return peft.PeftModel.from_pretrained(oracle.load(model), folder)


def assert_column(rows, column, own):
    for row in rows:
        expected = oracle.logprobs(own, row["prompt_ids"], row["response_ids"]).tolist()
        assert row[column] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [
        ("llama", None),
        ("gpt2", None),
        ("opt", None),
        ("llama", ["lm_head"]),
        ("llama", ["embed_tokens"]),
    ],
)
def test_the_exported_adapter_and_merged_model_are_the_policy_that_sampled(
    tmp_path, model_type, targets
):
    model = make_model(tmp_path / "model", model_type)
    job = write_job(
        tmp_path, model, lora={"rank": 4, "target_modules": targets}, algorithm={"beta": 0.1}
    )
    two_steps = train(job, "train.steps=2")
    rows = train(job).rollouts(step=3)
    Client(store=str(tmp_path / "store")).export(two_steps.state.id, tmp_path / "out")
    assert all("lora_" in name for name in two_steps.weights())
    assert max(abs(row["logprobs"][0] - row["ref_logprobs"][0]) for row in rows) > 0.05
    assert_column(rows, "logprobs", with_adapter(model, tmp_path / "out/adapter"))
    merged = oracle.load(tmp_path / "out/model")
    assert_column(rows, "logprobs", merged)
    assert_column(rows, "ref_logprobs", oracle.load(model))
    tied = merged.get_input_embeddings().weight is merged.get_output_embeddings().weight
    assert tied == (targets is None)


def test_an_adapter_that_peft_saved_with_its_output_head_can_be_trained_further(tmp_path, model):
    config = peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False)
    peft.get_peft_model(oracle.load(model), config).save_pretrained(tmp_path / "head")
    rows = train(write_job(tmp_path, model, lora={"adapter": "head"}), "train.steps=1").rollouts()
    assert_column(rows, "logprobs", with_adapter(model, tmp_path / "head"))


@pytest.mark.parametrize(
    ("model_type", "rank", "message"),
    [("gpt2", 4, "no LoRA for the gpt2"), ("llama", 600, "at most 512")],
)
def test_what_vllm_cannot_sample_is_refused_or_left_to_transformers(
    tmp_path, model_type, rank, message
):
    job = write_job(tmp_path, make_model(tmp_path / "model", model_type), lora={"rank": rank})
    assert gather(job).job.generate.engine == "transformers"
    assert gather(job, "lora=null").job.generate.engine == "auto"
    with pytest.raises(InputError, match=message):
        gather(job, "generate.engine=vllm")


def test_the_adapter_can_be_exported_alone(tmp_path, model):
    finished = train(write_job(tmp_path, model, lora={}), "train.steps=1")
    client = Client(store=str(tmp_path / "store"))
    client.export(finished.state.id, tmp_path / "out", adapter_only=True)
    assert {path.name for path in (tmp_path / "out").glob("*/")} == {"adapter", "rollouts"}


def test_one_model_is_policy_reference_and_stale_sampler(tmp_path, model, monkeypatch):
    loads, load_start = [], adapters.load_start
    monkeypatch.setattr(adapters, "load_start", lambda *a: loads.append(a) or load_start(*a))
    job = write_job(tmp_path, model, lora={"rank": 4}, algorithm={"type": "ppo"})
    finished = train(job, "train.staleness=1", "train.steps=5")
    assert len(loads) == 1
    assert max(finished.metric("logprob/sampler_gap_max")) < 1e-4
    assert min(finished.metric("update/first_ratio_gap")[1:]) > 0.01


def test_an_adapter_to_start_from_is_part_of_the_reference(tmp_path, model, adapter):
    job = write_job(tmp_path, model, lora={"adapter": "adapter"}, algorithm={"beta": 0.1})
    finished = train(job)
    assert finished.metric("logprob/kl")[0] == 0 < finished.metric("logprob/kl")[2]
    assert_column(finished.rollouts(), "ref_logprobs", with_adapter(model, adapter))
    assert finished.weights().keys() == load_file(adapter / "adapter_model.safetensors").keys()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_100_syncs_leave_the_base_weights_bit_identical(tmp_path, model, adapter, dtype):
    stages = Stages(write_job(tmp_path, model, lora={"adapter": "adapter"}), f"model.dtype={dtype}")
    weights = stages.models.policy(START).model.state_dict()
    before = {name: tensor.clone() for name, tensor in weights.items()}
    for number in range(1, 101):
        policy = stages.models.policy(
            Version(number, str(number), lambda: contextlib.nullcontext(adapter))
        )
    torch.testing.assert_close(policy.model.state_dict(), before, atol=0, rtol=0)
    assert {p.dtype for p in policy.model.parameters() if p.requires_grad} == {torch.float32}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["lora.target_modules=[q_proj, v_prj]"], "no layer 'v_prj'. Did you mean 'v_proj'"),
        (["lora.target_modules=[norm]"], "peft cannot put it on"),
        (["lora.adapter=adapter", "lora.rank=4"], "brings its own rank"),
        (["lora.adapter=./none"], "has no adapter_config.json"),
        (["lora.adapter=adapter", "model=deeper"], "the adapter and the model differ"),
        (["lora.adapter=adapter", "model=wider"], "size mismatch"),
        (["model=adapter"], "is an adapter. Name its base model"),
    ],
)
def test_an_adapter_that_cannot_work_is_refused(tmp_path, model, adapter, overrides, message):
    make_model(tmp_path / "deeper", num_hidden_layers=3)
    make_model(tmp_path / "wider", hidden_size=64)
    with pytest.raises(InputError, match=message):
        submit_inline(write_job(tmp_path, model), *overrides)
