"""Multimodal, quantised and unusual checkpoints: trained and exported whole, or else refused."""

import importlib.util
import shutil

import huggingface_hub
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from rollq import InputError
from rollq.pipeline.engines import vllm_model
from rollq.pipeline.models.weights import loading, saving
from rollq.schemas.errors import RollqError
from rollq.workers.lifecycle.export import export_job
from rollq.workers.plan import control
from tests import oracle
from tests.drivers import Finished, drive, gather, train
from tests.pipeline.models import families
from tests.pipeline.models.families import assert_logprobs, config_of, rewrite, tensors_in
from tests.tiny import make_model, make_tokenizer, write_job
from tests.workers.lifecycle.restarts import branch, stopped_after

# A rule, as a function of the user's would need a process of its own.
REWARDS = [{"type": "regex", "pattern": "a"}]
SIZES = {"steps": 2, "prompts_per_step": 2, "weight_decay": 0.1}


def job_for(folder, model, **sections):
    return write_job(
        folder, model, rewards=REWARDS, train=SIZES, algorithm={"beta": 0.1}, **sections
    )


def train_and_export(job, *overrides):
    """Returns a job that has taken two steps, and the export of the version that sampled step 2."""
    finished = train(job, "checkpoint.keep_every=1", *overrides)
    assert finished.metric("logprob/kl")[1] > 1e-4
    assert max(finished.metric("logprob/sampler_gap_max")) < 1e-4
    export_job(finished.job_store, finished.state, job.parent / "out", step=1)
    return finished, job.parent / "out"


def changed_names(before, after):
    assert before.keys() == after.keys()
    return [name for name in before if not torch.equal(before[name], after[name])]


@pytest.mark.parametrize(
    ("model_type", "lora"),
    [
        ("qwen3_5", None),
        ("qwen3_5", {}),
        ("gemma3", None),
        ("gemma4", {"target_modules": ["q_proj", "down_proj"]}),
        ("llava", {}),
    ],
)
def test_a_multimodal_model_trains_its_text_model_and_is_exported_whole(tmp_path, model_type, lora):
    start = families.add_extra_head(families.make_wrapper(tmp_path / "model", model_type))
    finished, out = train_and_export(job_for(tmp_path, start, lora=lora))
    changed = changed_names(tensors_in(start), tensors_in(out / "model"))
    assert changed
    assert all("language_model" in name for name in changed)
    for key in ("architectures", "model_type"):
        assert config_of(out / "model")[key] == config_of(start)[key]
    assert (out / "model" / families.PROCESSOR_FILE).exists()
    assert_logprobs(finished.rollouts(2), families.load_wrapper(out / "model"))
    if lora is not None:
        assert all("language_model" in name for name in tensors_in(out / "adapter"))
        adapted = peft.PeftModel.from_pretrained(families.load_wrapper(start), out / "adapter")
        assert_logprobs(finished.rollouts(2), adapted)


def test_an_adapter_for_the_text_model_alone_is_trained_further_in_its_wrapper(tmp_path):
    start = families.make_wrapper(tmp_path / "model", "qwen3_5")
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(oracle.load(start), config)
    adapted.save_pretrained(tmp_path / "adapter")
    finished = train(job_for(tmp_path, start, lora={"adapter": "adapter"}), "train.steps=1")
    assert_logprobs(finished.rollouts(), adapted)


@pytest.mark.parametrize(
    ("model_type", "quantise", "overrides"),
    [
        ("qwen3_moe", families.to_fp8, []),
        ("gpt_oss", families.to_mxfp4, ["lora={}"]),
    ],
)
def test_a_quantised_checkpoint_is_trained_and_exported_dequantised(
    tmp_path, model_type, quantise, overrides
):
    start = families.make_mixture(tmp_path / "model", model_type)
    twin = shutil.copytree(start, tmp_path / "twin")
    rewrite(twin, quantise(start))
    finished, out = train_and_export(job_for(tmp_path, start), *overrides)
    assert "dequantised" in finished.state.warnings["model_quantised"]
    assert_logprobs(finished.rollouts(), oracle.load(twin), "ref_logprobs")
    assert_logprobs(finished.rollouts(2), oracle.load(out / "model"))
    assert tensors_in(out / "model").keys() == tensors_in(twin).keys()
    assert "quantization_config" not in config_of(out / "model")


def in_four_bits(folder, **settings):
    """Loads a model as transformers and bitsandbytes do on their own."""
    config = BitsAndBytesConfig(load_in_4bit=True, **settings)
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )


@pytest.mark.parametrize("is_four_bit", [False, True], ids=["plain", "already-4-bit"])
def test_qlora_trains_on_the_weights_of_bitsandbytes_and_exports_them(tmp_path, model, is_four_bit):
    if is_four_bit:
        settings = {
            "bnb_4bit_use_double_quant": True,
            "llm_int8_skip_modules": ["lm_head", "o_proj"],
        }
        own = in_four_bits(model, bnb_4bit_quant_type="fp4", **settings)
        own.save_pretrained(tmp_path / "model")
        make_tokenizer().save_pretrained(tmp_path / "model")
        job = job_for(tmp_path, tmp_path / "model", lora={})
        finished, out = train_and_export(job)
    else:
        own = in_four_bits(model, bnb_4bit_quant_type="nf4")
        job = job_for(tmp_path, model, lora={})
        finished, out = train_and_export(job, "model.quantize=nf4")
    own = own.dequantize(torch.float32).eval()
    assert_logprobs(finished.rollouts(), own, "ref_logprobs")
    assert_logprobs(finished.rollouts(2), oracle.load(out / "model"))
    assert_logprobs(finished.rollouts(2), peft.PeftModel.from_pretrained(own, out / "adapter"))
    with finished.job_store.inputs(finished.state) as inputs:
        assert inputs.job.model.quantize == "nf4"
        loaded = loading.load_start(inputs).model.state_dict()
    assert sum(name.endswith(".packed") for name in loaded) == (12 if is_four_bit else 14)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_four_bit_layer_has_the_output_and_gradient_of_its_weight(tmp_path, model, dtype):
    inputs = gather(job_for(tmp_path, model, lora={}), "model.quantize=nf4", f"model.dtype={dtype}")
    layer = loading.load_start(inputs).model.model.layers[0].mlp.up_proj
    rows = torch.randn(1, 5, 32).to(layer.weight.dtype).requires_grad_()
    outputs = [layer(rows), rows.double() @ layer.weight.double().T]
    gradients = [torch.autograd.grad(output.square().sum(), rows)[0] for output in outputs]
    within = 1e-2 if dtype == "bfloat16" else 1e-6
    for found, expected in (outputs, gradients):
        assert (found - expected).norm() < within * expected.norm()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised with gptq"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with awq"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
        ({"quantization_config": {"load_in_8bit": True}}, "bitsandbytes in 8 bits"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "quantised with MLX"),
        ({"quantization_config": {"quant_method": "fp8"}}, "a layout that rollq cannot undo"),
        ({"num_hidden_layers": 3}, "lacks 9 of the model's weights"),
    ],
)
def test_a_checkpoint_that_cannot_be_trained_faithfully_is_refused(
    tmp_path, model, config, message
):
    start = rewrite(shutil.copytree(model, tmp_path / "model"), **config)
    with pytest.raises(InputError, match=message):
        gather(job_for(tmp_path, start))


def test_scales_that_the_configuration_does_not_mention_are_refused(tmp_path, model):
    start = shutil.copytree(model, tmp_path / "model")
    families.to_fp8(start)
    with pytest.raises(InputError, match="does not say how"):
        gather(job_for(tmp_path, rewrite(start, quantization_config=None)))


def test_four_bits_are_refused_without_an_adapter_or_the_library(tmp_path, model, monkeypatch):
    job = job_for(tmp_path, model)
    with pytest.raises(InputError, match="Add `lora: "):
        gather(job, "model.quantize=nf4")
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: None if name == "bitsandbytes" else find_spec(name, *rest),
    )
    with pytest.raises(InputError, match=r"needs bitsandbytes.*\[qlora\]"):
        gather(job, "model.quantize=nf4", "lora={}")
    start = shutil.copytree(model, tmp_path / "model")
    rewrite(start, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    with pytest.raises(InputError, match="is in 4 bits, which needs bitsandbytes"):
        gather(job, f"model={start}")


def test_a_head_that_differs_from_the_embedding_it_is_tied_to_is_kept(tmp_path, model):
    start = shutil.copytree(model, tmp_path / "model")
    tensors = tensors_in(start)
    head = tensors["model.embed_tokens.weight"].flip(0)
    inputs = gather(job_for(tmp_path, rewrite(start, tensors | {"lm_head.weight": head})))
    assert dict(loading.read_start(inputs, loading.empty_start(inputs)))["lm_head.weight"].equal(
        head
    )
    assert config_of(start)["tie_word_embeddings"]


def test_such_a_head_on_the_hub_is_refused_before_vllm_would_drop_it(tmp_path, model, monkeypatch):
    commit = "0" * 40
    start = shutil.copytree(model, tmp_path / "cache/models--tiny--llama/snapshots" / commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(vllm_model, "start_vllm", lambda *arguments, **options: "started")
    tensors = tensors_in(start)
    embedding = tensors["model.embed_tokens.weight"]
    rewrite(start, tensors | {"lm_head.weight": embedding.clone()})
    inputs = gather(job_for(tmp_path, "tiny/llama"), f"model.revision='{commit}'")
    empty = loading.empty_model(inputs.model_folder)
    assert vllm_model.start_policy(inputs, empty, None, sequences=1) == "started"
    rewrite(start, tensors | {"lm_head.weight": embedding.flip(0)})
    with pytest.raises(RollqError, match="differs from its embedding"):
        vllm_model.start_policy(inputs, empty, None, sequences=1)


def test_a_routers_bias_stays_in_float32_in_a_quantised_bfloat16_job(tmp_path):
    start = families.make_router_with_bias(tmp_path / "model")
    inputs = gather(job_for(tmp_path, start, lora={}), "model.quantize=nf4", "model.dtype=bfloat16")
    loaded = loading.load_start(inputs).model.state_dict()
    biases = {name: bias for name, bias in tensors_in(start).items() if "correction_bias" in name}
    assert biases
    torch.testing.assert_close(
        {name: loaded[name] for name in biases}, biases, atol=0, rtol=0, check_device=False
    )


def test_a_sharded_model_from_the_hub_is_exported_with_its_extra_tensors(
    tmp_path, model, monkeypatch
):
    commit = "0" * 40
    repository = tmp_path / "cache/models--tiny--llama"
    start = families.add_extra_head(shutil.copytree(model, repository / "snapshots" / commit))
    tensors = tensors_in(start)
    (start / "model.safetensors").unlink()
    monkeypatch.setattr(saving, "SHARD_BYTES", 12_000)
    saving.write_shards(tensors, start)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    finished, out = train_and_export(job_for(tmp_path, "tiny/llama"), f"model.revision='{commit}'")
    assert "mtp.fc.weight" not in finished.weights()
    assert "mtp.fc.weight" not in changed_names(tensors, tensors_in(out / "model"))
    assert_logprobs(finished.rollouts(2), oracle.load(out / "model"))


@pytest.mark.parametrize("model_type", ["mixtral", "gemma3", "gpt_neox"])
def test_a_version_is_loaded_into_a_policy_in_place(tmp_path, model_type, device):
    make = families.make_wrapper if model_type == "gemma3" else make_model
    start = make(tmp_path / "model", model_type)
    policy = loading.load_policy(str(start), device.dtype, device=torch.device(device.type))
    places = {name: tensor.data_ptr() for name, tensor in policy.model.state_dict().items()}
    tensors = {name: torch.randn_like(tensor) for name, tensor in tensors_in(start).items()}
    version = rewrite(shutil.copytree(start, tmp_path / "version"), tensors)
    loading.load_into(policy, version)
    expected = type(policy.model).from_pretrained(version, dtype=device.dtype).state_dict()
    found = policy.model.state_dict()
    torch.testing.assert_close(found, expected, atol=0, rtol=0, check_device=False)
    assert places == {name: tensor.data_ptr() for name, tensor in found.items()}

    rewrite(version, dict(list(tensors_in(start).items())[1:]))
    with pytest.raises(RollqError, match=r"lacks \d of the model's weights"):
        loading.load_into(policy, version)
    torch.testing.assert_close(found, expected, atol=0, rtol=0, check_device=False)


def test_the_empty_model_is_the_loaded_one_without_its_numbers(tmp_path):
    start = families.make_wrapper(tmp_path / "model", "gemma3")
    inputs = gather(job_for(tmp_path, start))
    loaded = loading.load_start(inputs).model
    empty = loading.empty_start(inputs)
    assert type(empty) is type(loaded)
    trained = {name: weight.requires_grad for name, weight in loaded.named_parameters()}
    assert trained == {name: weight.requires_grad for name, weight in empty.named_parameters()}
    assert trained == {name: "language_model" in name for name in trained}
    loading.compute_buffers(empty, torch.device("cpu"))
    torch.testing.assert_close(dict(empty.named_buffers()), dict(loaded.named_buffers()))


def test_a_branch_keeps_its_parents_way_to_load_the_model(tmp_path, model):
    job = job_for(tmp_path, model, lora={})
    settings = ["model.quantize=nf4", "model.head_dtype=float32", "train.rounding=nearest"]
    stopped = stopped_after(1, [control.pause], job, *settings)
    parent = Finished(stopped.state, stopped.job_store)
    child = drive(*branch(parent, tmp_path, 1, job=job))
    assert child.checksum == train(job, *settings).checksum
    child_job = child.job_store.read_job(child.state)
    assert (child_job.model.head_dtype, child_job.train.rounding) == ("float32", "nearest")
    for override in ("model.quantize=null", "train.rounding=unbiased"):
        for job_file in (None, job):
            with pytest.raises(InputError, match="a branch goes on"):
                branch(parent, tmp_path, 1, override, job=job_file)
    own_head = branch(parent, tmp_path, 1, "model.head_dtype=auto", job=job)
    assert own_head.job_store.read_job(own_head.state).model.head_dtype == "auto"
