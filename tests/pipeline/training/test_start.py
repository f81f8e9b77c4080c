"""Ranks that read only their own rows start with the very weights of one process."""

import pytest
import torch
import transformers

from rollq.pipeline.training.trainer import LocalTrainer
from rollq.schemas.report import Report
from tests.drivers import Stages
from tests.pipeline.training.trainers import checkpoint_of, ranks_for, rollouts_of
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
    stages = Stages(write_job(tmp_path, experts), BFLOAT16, *overrides)
    alone = checkpoint_of(LocalTrainer(stages.job_stages), tmp_path / "1")
    for count in (2, 3):
        with ranks_for(stages, count) as ranks:
            assert_same(checkpoint_of(ranks, tmp_path / str(count)), alone)
    weights = torch.cat([tensor[tensor != 0] for tensor in alone.values()])
    assert (weights != weights.bfloat16()).float().mean() > 0.99


def test_a_bfloat16_job_is_the_same_through_a_checkpoint_and_through_a_replay(tmp_path, experts):
    stages = Stages(write_job(tmp_path, experts), BFLOAT16, "train.learning_rate=1e-4")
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
