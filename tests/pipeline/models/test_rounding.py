"""Unbiased rounding of master weights to bfloat16."""

import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

from rollq.pipeline.models import rounding
from rollq.pipeline.models.rounding import spread_master_weights
from rollq.schemas.job_file import load_job
from rollq.schemas.report import Report
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from tests.drivers import Stages
from tests.tiny import make_model, write_job


@pytest.fixture
def job(tmp_path, model):
    return load_job(write_job(tmp_path, model), ["model.dtype=bfloat16"])


def spread(job, weights, name="weight", device="cpu"):
    module = nn.ParameterDict({name: weights.to(device, copy=True)})
    spread_master_weights(module, job)
    return module[name].detach().cpu()


def exact_weights(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16().float()


def test_every_bfloat16_number_still_rounds_to_itself(job):
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).repeat(8)
    moved = spread(job, numbers.float())
    torch.testing.assert_close(moved.bfloat16(), numbers, atol=0, rtol=0, equal_nan=True)
    assert moved[numbers == 0].eq(0).all()
    assert (moved != numbers).float().mean() > 0.99


def test_a_weight_that_is_no_bfloat16_number_or_is_frozen_stays(job):
    weights = torch.tensor([0.1, -1.0001, 3.3])
    assert torch.equal(spread(job, weights), weights)
    frozen = nn.LayerNorm(8).requires_grad_(False)
    spread_master_weights(frozen, job)
    assert frozen.weight.eq(1).all()


@pytest.mark.parametrize("share", [-0.3, 0.01, 0.1, 0.45])
def test_an_update_of_less_than_half_a_step_moves_the_rounded_weights_by_as_much(job, share):
    weights = torch.full((400_000,), 1.5)
    update = share * 2**-7
    rounded = (spread(job, weights) + update).bfloat16().double()
    assert (rounded - 1.5).mean().item() == pytest.approx(update, rel=0.05)
    nearest = spread(job.replace(train={"rounding": "nearest"}), weights)
    assert (nearest + update).bfloat16().eq(1.5).all()


def test_the_places_are_unrelated_between_neighbours_names_and_seeds(job):
    ones = torch.full((100_000,), 1.5)
    places = spread(job, ones)
    others = [places.roll(1), places.roll(1024), spread(job, ones, "bias")]
    others.append(spread(job.model_copy(update={"seed": 1}), ones))
    correlations = torch.corrcoef(torch.stack([places, *others]).double())[0, 1:]
    assert correlations.abs().max() < 0.015


def test_the_places_are_the_same_on_any_device_and_in_any_chunks(job, device, monkeypatch):
    weights = exact_weights(37, 11)
    expected = spread(job, weights)
    monkeypatch.setattr(rounding, "WEIGHTS_AT_ONCE", 50)
    assert torch.equal(spread(job, weights, device=device.type), expected)


def test_the_places_stay_the_same_from_release_to_release(job):
    # A stored job's steps are replayed from them.
    bits = spread(job, torch.ones(3)).view(torch.int32) - 0x3F800000
    assert bits.tolist() == [-5300, -21501, -25980]


def test_a_bfloat16_job_follows_its_float32_twin_where_nearest_rounding_stands_still(tmp_path):
    start = AutoModelForCausalLM.from_pretrained(make_model(tmp_path / "model"), dtype="bfloat16")
    start.save_pretrained(tmp_path / "model")
    job_file = write_job(tmp_path, tmp_path / "model", train={"steps": 1, "learning_rate": 1e-4})

    stages = Stages(job_file)
    rollouts = stages.logprob(stages.reward(stages.generate()))

    def change(*settings):
        """Returns by how much one update on those rollouts changes the published weights."""
        job_stages = Stages(job_file, *settings).job_stages
        job_stages.training()(rollouts, Report())
        job_stages.models.mark_trained("trained")
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        job_stages.models.copy_weights()(folder)
        weights = load_file(folder / "model.safetensors")
        return torch.cat([(weights[n].float() - start.get_parameter(n)).flatten() for n in weights])

    twin = change("model.dtype=float32")

    def share_of_twin(*settings):
        return (change("model.dtype=bfloat16", *settings).dot(twin) / twin.dot(twin)).item()

    assert share_of_twin() == pytest.approx(1, abs=0.1)
    assert share_of_twin("train.rounding=nearest") < 0.3


def test_a_job_that_was_stored_before_there_was_a_choice_keeps_rounding_to_nearest():
    store = Store(str(Path(__file__).parents[2] / "workers/stored/deltas-1"))
    job_store = JobStore(store, "tiny-091b8c35")
    job = job_store.read_job(job_store.read_state())
    assert (job.model.dtype, job.train.rounding) == ("bfloat16", "nearest")
    assert (job.train.micro_batch_tokens, job.train.activation_checkpointing) == (2048, False)
