"""The trainer in the worker's own process, when it runs out of memory beside vLLM."""

import pytest
import torch

from rollq.pipeline.models import full_weights
from rollq.pipeline.stages.turns import Turns
from rollq.pipeline.training import checkpoint
from rollq.pipeline.training.trainer import LocalTrainer, StartOver
from rollq.schemas.errors import RollqError
from rollq.schemas.report import Report
from tests.drivers import Stages, train
from tests.pipeline.training.trainers import REWARDS, checkpoint_of, rollouts_of
from tests.tiny import write_job


def fit_only_without_vllm(monkeypatch, owner, name):
    """Makes a function run out of memory when it is through, until vLLM has been sent away."""
    on_the_gpu = ["vllm"]
    function = getattr(owner, name)

    def cramped(*arguments, **options):
        result = function(*arguments, **options)
        if on_the_gpu:
            raise torch.OutOfMemoryError
        return result

    monkeypatch.setattr(owner, name, cramped)
    monkeypatch.setattr(Turns, "make_room", lambda self: bool(on_the_gpu and on_the_gpu.pop()))


def test_adamw_gets_the_memory_of_vllm_and_its_step_is_made_once(tmp_path, model, monkeypatch):
    job = write_job(tmp_path, model, rewards=REWARDS, train={"steps": 2})
    expected = train(job)
    fit_only_without_vllm(monkeypatch, torch.optim.AdamW, "step")
    assert train(job).checksum == expected.checksum


def test_a_checkpoint_gets_the_memory_of_vllm(tmp_path, model, monkeypatch):
    fit_only_without_vllm(monkeypatch, checkpoint, "restore")
    trainer = LocalTrainer(Stages(write_job(tmp_path, model, rewards=REWARDS)).job_stages)
    checkpoint_of(trainer, tmp_path / "saved")
    with pytest.raises(StartOver):
        trainer.load_checkpoint(tmp_path / "saved")
    trainer.stop()
    trainer.load_checkpoint(tmp_path / "saved")


def test_the_weights_to_train_get_the_memory_of_vllm(tmp_path, model, monkeypatch):
    job = write_job(tmp_path, model, rewards=REWARDS)
    expected = Stages(job).job_stages.training().parameters()
    fit_only_without_vllm(monkeypatch, full_weights, "load_start")
    found = Stages(job).job_stages.training().parameters()
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_without_vllm_to_send_away_it_does_not_start_over(tmp_path, model, monkeypatch):
    stages = Stages(write_job(tmp_path, model, rewards=REWARDS))
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: torch.empty(2**58))
    with pytest.raises(RollqError, match="not enough memory for the gradients"):
        LocalTrainer(stages.job_stages).update(rollouts_of(stages), Report(), 1)
