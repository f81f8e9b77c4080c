"""Ranks that read only their own rows start with the very weights of one process."""

import peft
import pytest
import torch
import transformers

from rollq.pipeline.training.trainer import LocalTrainer
from rollq.schemas.errors import RollqError
from rollq.schemas.report import Report
from tests import oracle
from tests.drivers import Stages
from tests.pipeline.models import families
from tests.pipeline.training.trainers import (
    REWARDS,
    checkpoint_of,
    ranks_for,
    rollouts_of,
    state_of,
)
from tests.tiny import make_model, write_job

pytestmark = pytest.mark.faults

BFLOAT16 = "model.dtype=bfloat16"
# So that the last of three ranks has none of the adapter's rows.
LORA = "lora.rank=2"


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.fixture
def experts(tmp_path):
    """A model in bfloat16 with four experts, which leaves none for the last of three ranks."""
    folder = make_model(tmp_path / "experts", "qwen3_moe", vocab_size=19)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("overrides", [[], [LORA]], ids=["all-weights", "lora"])
def test_master_weights_are_spread_alike_on_any_number_of_ranks(tmp_path, experts, overrides):
    stages = Stages(write_job(tmp_path, experts, rewards=REWARDS), BFLOAT16, *overrides)
    alone = checkpoint_of(LocalTrainer(stages.job_stages), tmp_path / "1")
    for count in (2, 3):
        with ranks_for(stages, count) as ranks:
            assert_same(checkpoint_of(ranks, tmp_path / str(count)), alone)
    weights = torch.cat([tensor[tensor != 0] for tensor in alone.values()])
    assert (weights != weights.bfloat16()).float().mean() > 0.99


def test_a_bfloat16_job_is_the_same_through_a_checkpoint_and_through_a_replay(tmp_path, experts):
    stages = Stages(
        write_job(tmp_path, experts, rewards=REWARDS), BFLOAT16, "train.learning_rate=1e-4"
    )
    first, second = rollouts_of(stages, 1), rollouts_of(stages, 2)
    with ranks_for(stages, 3) as ranks:
        ranks.update(first, Report(), 2)
        halfway = checkpoint_of(ranks, tmp_path / "halfway")
        ranks.update(second, Report(), 2)
        undisturbed = checkpoint_of(ranks, tmp_path / "undisturbed")
        ranks.stop()
        ranks.load_checkpoint(tmp_path / "halfway")
        ranks.update(second, Report(), 2)
        assert_same(checkpoint_of(ranks, tmp_path / "resumed"), undisturbed)
        ranks.stop()
        for step in (first, second):
            ranks.update(step, Report(), 2)
        assert_same(checkpoint_of(ranks, tmp_path / "replayed"), undisturbed)
    assert not any(torch.equal(halfway[key], undisturbed[key]) for key in halfway)


def hybrid_in_a_wrapper(folder):
    return families.make_wrapper(folder, "qwen3_5"), []


def wrapper_in_four_bits(folder):
    return families.make_wrapper(folder, "gemma3"), ["lora={}", "model.quantize=nf4"]


def experts_in_fp8(folder):
    families.to_fp8(families.make_mixture(folder, "qwen3_moe"))
    return folder, []


def experts_in_mxfp4(folder):
    families.to_mxfp4(families.make_mixture(folder, "gpt_oss"))
    return folder, ["lora={}"]


def adapter_with_embeddings(folder):
    """An adapter whose file also has a copy of the embedding, and a norm that it trains whole."""
    make_model(folder, tie_word_embeddings=False)
    targets = {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["model.norm"]}
    config = peft.LoraConfig(r=3, init_lora_weights=False, task_type="CAUSAL_LM", **targets)
    adapted = peft.get_peft_model(oracle.load(folder), config)
    adapted.save_pretrained(folder.parent / "adapter", save_embedding_layers=True)
    return folder, [f"lora.adapter={folder.parent / 'adapter'}"]


@pytest.mark.parametrize(
    "make",
    [
        hybrid_in_a_wrapper,
        wrapper_in_four_bits,
        experts_in_fp8,
        experts_in_mxfp4,
        adapter_with_embeddings,
    ],
)
def test_each_kind_of_checkpoint_trains_on_ranks_as_in_one_process(tmp_path, make):
    model, overrides = make(tmp_path / "model")
    # AdamW turns the rounding of a tiny gradient into a whole step, unless its epsilon is large.
    train = {"prompts_per_step": 2, "adam_epsilon": 1e-3}
    stages = Stages(write_job(tmp_path, model, rewards=REWARDS, train=train), *overrides)
    one, step = LocalTrainer(stages.job_stages), rollouts_of(stages)
    expected, report = Report(), Report()
    one.update(step, expected, 1)
    with ranks_for(stages) as two:
        two.update(step, report, 1)
        found = state_of(two, tmp_path / "two")
    assert expected.metrics["update/grad_norm"] > 0.01
    assert report.metrics == pytest.approx(expected.metrics, rel=1e-4, abs=1e-5)
    torch.testing.assert_close(found, state_of(one, tmp_path / "one"), atol=1e-5, rtol=1e-4)


def test_a_routers_bias_stays_in_float32_under_a_bfloat16_adapter(tmp_path):
    model = families.make_router_with_bias(tmp_path / "model")
    stages = Stages(write_job(tmp_path, model, rewards=REWARDS), BFLOAT16, LORA)
    report = Report()
    with ranks_for(stages) as two:
        two.update(rollouts_of(stages), report, 1)
    assert report.metrics["update/skipped"] == 0
    assert report.metrics["update/first_ratio_gap"] < 0.05


def test_ranks_refuse_a_checkpoint_that_lacks_a_weight(tmp_path, model):
    stages = Stages(write_job(tmp_path, model))
    tensors = families.tensors_in(stages.inputs.model_folder)
    del tensors["model.norm.weight"]
    (stages.inputs.model_folder / "model.safetensors").unlink()
    families.rewrite(stages.inputs.model_folder, tensors)
    with ranks_for(stages) as two, pytest.raises(RollqError, match=r"lacks 1 .* model\.norm"):
        two.save_checkpoint(tmp_path)
