import contextlib

import peft
import pytest
import torch
from safetensors.torch import load_file

from rollq import InputError
from rollq.pipeline.models import adapters
from rollq.pipeline.models.weights import lora as merging
from rollq.pipeline.models.weights.lora import save_merged
from rollq.pipeline.versions import START, Version
from rollq.workers.lifecycle.export import export_job
from tests import oracle
from tests.devices import relative_error
from tests.drivers import Stages, gather, submit_inline, train
from tests.pipeline.models import families
from tests.tiny import make_model, write_job

# A rule, as a function of the user's would need a process of its own.
RULE = [{"type": "regex", "pattern": "a"}]


@pytest.fixture
def adapter(tmp_path, model):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    peft.get_peft_model(oracle.load(model), config).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def with_adapter(model, folder):
    return peft.PeftModel.from_pretrained(oracle.load(model), folder)


def assert_column(rows, column, own, within=1e-4):
    for row in rows:
        expected = oracle.logprobs(own, row["prompt_ids"], row["response_ids"]).tolist()
        assert row[column] == pytest.approx(expected, abs=within)


def job_on(device, folder, model, **sections):
    path = write_job(folder, model, rewards=RULE, generate={"engine": "transformers"}, **sections)
    path.write_text(path.read_text().replace('"path"', f'"dtype": "{device.dtype_name}", "path"'))
    return path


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
    tmp_path, model_type, targets, device
):
    model = make_model(tmp_path / "model", model_type)
    lora = {"rank": 4, "target_modules": targets}
    job = job_on(device, tmp_path, model, lora=lora, algorithm={"beta": 0.1})
    finished = train(job, "checkpoint.keep_every=2", "train.learning_rate=0.05")
    rows = finished.rollouts(step=3)
    export_job(finished.job_store, finished.state, tmp_path / "out", step=2)
    within = device.within(1e-4, 0.12)
    assert all("lora_" in name for name in finished.weights())
    assert max(abs(row["logprobs"][0] - row["ref_logprobs"][0]) for row in rows) > 0.3
    assert_column(rows, "logprobs", with_adapter(model, tmp_path / "out/adapter"), within)
    merged = oracle.load(tmp_path / "out/model").float()
    assert_column(rows, "logprobs", merged, within)
    assert_column(rows, "ref_logprobs", oracle.load(model), within)
    tied = merged.get_input_embeddings().weight is merged.get_output_embeddings().weight
    assert tied == (targets is None)


def test_merging_an_adapter_that_is_smaller_than_a_rounding_step_is_unbiased(tmp_path, device):
    model = make_model(tmp_path / "model", hidden_size=256)
    oracle.load(model).bfloat16().save_pretrained(model)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=["up_proj"])
    adapted = peft.get_peft_model(oracle.load(model).float(), config)
    layers = [layer.mlp.up_proj for layer in adapted.model.model.layers]
    for layer in layers:
        torch.nn.init.normal_(layer.lora_B["default"].weight, std=1e-3)
    adapted.save_pretrained(tmp_path / "adapter")
    inputs = gather(job_on(device, tmp_path, model, lora={}))
    save_merged(inputs, tmp_path / "adapter", tmp_path / "merged")
    merged = oracle.load(tmp_path / "merged").float()
    start = torch.cat([layer.weight for layer in layers])
    wanted = torch.cat([layer.get_delta_weight("default") for layer in layers])
    found = torch.cat([layer.mlp.up_proj.weight for layer in merged.model.layers]) - start
    # Rounding to the nearest would keep none of these changes.
    small = wanted.abs() < start.abs() / 512
    assert small.float().mean() > 0.5
    kept_share = (found * wanted)[small].sum() / wanted[small].square().sum()
    assert kept_share.item() == pytest.approx(1, abs=device.within(1e-3, 0.15))


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [("llama", ["q_proj", "lm_head"]), ("gpt_oss", ["q_proj", "gate_up_proj", "down_proj"])],
)
def test_merging_holds_one_layer_at_a_time_in_float32(tmp_path, monkeypatch, model_type, targets):
    model = families.make_mixture(tmp_path / "model", model_type, num_hidden_layers=2)
    job = write_job(tmp_path, model, rewards=RULE, lora={"rank": 2, "target_modules": targets})
    inputs = gather(job, "model.dtype=bfloat16")
    adapted = merging.add_adapter(merging.load_plain_start(inputs, torch.float32), inputs)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.3)
    merging.save_adapter(adapted, merging.adapter_weights(adapted), inputs.job, tmp_path)
    start = merging.load_plain_start(inputs, torch.bfloat16)
    weights, wide_shares, spread = list(start.parameters()), [], merging.spread_master_weights

    def note_and_spread(*arguments):
        wide = sum(weight.numel() for weight in weights if weight.dtype == torch.float32)
        wide_shares.append(wide / sum(weight.numel() for weight in weights))
        spread(*arguments)

    monkeypatch.setattr(merging, "load_plain_start", lambda inputs, dtype: start.to(dtype))
    monkeypatch.setattr(merging, "spread_master_weights", note_and_spread)
    save_merged(inputs, tmp_path, tmp_path / "merged")
    assert 0 < max(wide_shares) < 0.5
    # peft would merge the head's adapter into the embedding too, which the policy never did.
    embedding = adapted.get_input_embeddings()
    embedding.weight = torch.nn.Parameter(embedding.weight.clone())
    expected = adapted.merge_and_unload().state_dict()
    merged = oracle.load(tmp_path / "merged").state_dict()
    assert relative_error([merged[name] for name in expected], expected.values()) < 0.01


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [
        ("qwen3_moe", None),
        ("mixtral", None),
        ("qwen3_moe", ["gate_proj", "up_proj", "down_proj"]),
        ("gpt_oss", ["q_proj", "gate_up_proj", "down_proj"]),
    ],
)
def test_a_mixture_of_experts_gets_an_adapter_on_attention_or_on_the_named_experts(
    tmp_path, model_type, targets
):
    model = families.make_mixture(tmp_path / "model", model_type)
    job = write_job(tmp_path, model, rewards=RULE, lora={"rank": 2, "target_modules": targets})
    finished = train(job, "checkpoint.keep_every=1", "train.steps=2", "algorithm.beta=0.1")
    export_job(finished.job_store, finished.state, tmp_path / "out", step=1)
    assert finished.metric("logprob/kl")[1] > 1e-5
    assert_column(finished.rollouts(2), "logprobs", with_adapter(model, tmp_path / "out/adapter"))
    assert_column(finished.rollouts(2), "logprobs", oracle.load(tmp_path / "out/model"))
    names = finished.weights()
    notes = " ".join(finished.state.warnings.values())
    if targets:
        assert sum(".experts." in name for name in names) == 8
        assert "transformers samples this job" in notes
        with pytest.raises(InputError, match="an adapter on experts"):
            gather(job, "generate.engine=vllm")
    else:
        assert [".self_attn." in name for name in names] == [True] * 16
        assert "only on the attention layers" in notes
        assert gather(job).job.generate.engine == "auto"


@pytest.mark.parametrize(
    ("targets", "message"),
    [("[up_proj]", "without also targeting gate_proj"), ("[down_proj, q_prj]", "no layer 'q_prj'")],
)
def test_targets_that_do_not_fit_a_mixture_of_experts_are_refused(tmp_path, targets, message):
    job = write_job(tmp_path, make_model(tmp_path / "model", "qwen3_moe"), rewards=RULE)
    with pytest.raises(InputError, match=message):
        gather(job, f"lora.target_modules={targets}")


def test_the_default_leaves_out_a_layer_on_which_vllm_would_ignore_the_adapter(tmp_path):
    shared = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 8}
    model = families.make_wrapper(tmp_path / "model", "gemma4", **shared)
    job = write_job(tmp_path, model, rewards=RULE, lora={})
    assert gather(job).job.generate.engine == "auto"
    with pytest.raises(InputError, match="only the keys"):
        gather(job, "lora.target_modules=[k_proj]", "generate.engine=vllm")


def test_an_adapter_that_peft_saved_with_its_output_head_can_be_trained_further(tmp_path, model):
    config = peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False)
    peft.get_peft_model(oracle.load(model), config).save_pretrained(tmp_path / "head")
    rows = train(write_job(tmp_path, model, lora={"adapter": "head"}), "train.steps=1").rollouts()
    assert_column(rows, "logprobs", with_adapter(model, tmp_path / "head"))


@pytest.mark.parametrize(
    ("model_type", "lora", "message"),
    [
        ("gpt2", {}, "no LoRA for the gpt2"),
        ("llama", {"rank": 600}, "at most 512"),
        ("gemma2", {"target_modules": ["lm_head"]}, "no adapter on lm_head"),
    ],
)
def test_what_vllm_cannot_sample_is_refused_or_left_to_transformers(
    tmp_path, model_type, lora, message
):
    job = write_job(tmp_path, make_model(tmp_path / "model", model_type), rewards=RULE, lora=lora)
    assert message in gather(job).read_findings().notes["engine"]
    assert gather(job).job.generate.engine == "transformers"
    assert gather(job, "lora=null").job.generate.engine == "auto"
    with pytest.raises(InputError, match=message):
        gather(job, "generate.engine=vllm")


def test_the_adapter_can_be_exported_alone(tmp_path, model):
    from rollq import Client  # It needs Redis's package, which this file's contracts must not.

    finished = train(write_job(tmp_path, model, lora={}), "train.steps=1")
    client = Client(store=str(tmp_path / "store"))
    client.export(finished.state.id, tmp_path / "out", adapter_only=True)
    assert {path.name for path in (tmp_path / "out").glob("*/")} == {"adapter", "rollouts"}


def test_one_model_is_policy_reference_and_stale_sampler(tmp_path, model, monkeypatch, device):
    loads, load_start = [], adapters.load_start
    monkeypatch.setattr(adapters, "load_start", lambda *a: loads.append(a) or load_start(*a))
    job = job_on(device, tmp_path, model, lora={"rank": 4}, algorithm={"type": "ppo"})
    finished = train(job, "train.staleness=1", "train.steps=5")
    assert len(loads) == 1
    assert max(finished.metric("logprob/sampler_gap_max")) < device.within(1e-4, 0.12)
    assert min(finished.metric("update/first_ratio_gap")[1:]) > 0.01


def test_an_adapter_to_start_from_is_part_of_the_reference(tmp_path, model, adapter, device):
    job = job_on(device, tmp_path, model, lora={"adapter": "adapter"}, algorithm={"beta": 0.1})
    finished = train(job)
    assert finished.metric("logprob/kl")[0] == 0 < finished.metric("logprob/kl")[2]
    own = with_adapter(model, adapter)
    assert_column(finished.rollouts(), "ref_logprobs", own, device.within(1e-4, 0.12))
    assert finished.weights().keys() == load_file(adapter / "adapter_model.safetensors").keys()


def test_100_syncs_leave_the_base_weights_bit_identical(tmp_path, model, adapter, device):
    stages = Stages(job_on(device, tmp_path, model, lora={"adapter": "adapter"}))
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
        (["lora.target_modules=[fused_qkv]"], "no layer 'fused_qkv'"),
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
