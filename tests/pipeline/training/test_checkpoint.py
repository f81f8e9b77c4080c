"""Checkpoints of many shards, in one process and on ranks with and without a shared disk."""

import json
import tempfile
from pathlib import Path

import pytest
import torch

from rollq.pipeline.training import checkpoint
from rollq.pipeline.training.trainer import LocalTrainer
from rollq.schemas.errors import RollqError
from rollq.schemas.report import Report
from tests.drivers import Stages
from tests.pipeline.training.trainers import REWARDS, checkpoint_of, ranks_for, rollouts_of
from tests.tiny import make_model, write_job

SMALL_SHARD_BYTES = 4000
# AdamW turns the rounding of a tiny gradient into a whole step, unless its epsilon is large.
TRAIN = {"prompts_per_step": 3, "adam_epsilon": 1e-3}


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_checkpoint_of_many_shards_restores_every_tensor(tmp_path, model, device, monkeypatch):
    job = write_job(tmp_path, model, rewards=REWARDS)
    stages = Stages(job, "algorithm=ppo", f"model.dtype={device.dtype_name}")
    trainer, step = LocalTrainer(stages.job_stages), rollouts_of(stages)
    trainer.update(step, Report(), 2)
    in_one_file = checkpoint_of(trainer, tmp_path / "one")
    monkeypatch.setattr(checkpoint, "SHARD_BYTES", SMALL_SHARD_BYTES)
    checkpoint_of(trainer, tmp_path / "many")
    assert len(files_of(tmp_path / "many")) > 2 * checkpoint.THREADS
    trainer.stop()
    trainer.load_checkpoint(tmp_path / "many")
    restored = checkpoint_of(trainer, tmp_path / "restored")
    torch.testing.assert_close(restored, in_one_file, atol=0, rtol=0)


def test_the_checkpoint_of_a_model_of_another_size_is_refused(tmp_path, model):
    wider = make_model(tmp_path / "wider", intermediate_size=64)
    checkpoint_of(LocalTrainer(Stages(write_job(tmp_path, wider)).job_stages), tmp_path / "saved")
    trainer = LocalTrainer(Stages(write_job(tmp_path, model)).job_stages)
    with pytest.raises(RollqError, match=r"differ in model\.layers\.0\.mlp\.down_proj"):
        trainer.load_checkpoint(tmp_path / "saved")


# A path that leads each process to a folder of its own, as one on each node's disk would.
OWN_DISK = Path("/proc/self/cwd")
# The first two ranks are on node 0. Each rank notes the shards that it writes.
ON_TWO_NODES = """
import json, os, torch, rollq
from rollq.pipeline.training import checkpoint
from rollq.pipeline.training.ranks import collectives
class OnTwoNodes(rollq.Grpo):
    def __init__(self, job):
        super().__init__(job)
        if not torch.distributed.is_initialized():
            return
        rank = torch.distributed.get_rank()
        os.chdir(f"{folder}/node-{{rank // 2}}")
        save_file = checkpoint.save_file
        def save_and_note(tensors, file):
            save_file(tensors, file)
            with open("{folder}/writers", "a") as writers:
                writers.write(json.dumps([file.parent.name, rank]) + "\\n")
        checkpoint.save_file = save_and_note
        checkpoint.SHARD_BYTES = collectives.BYTES_AT_ONCE = {shard_bytes}
"""


@pytest.mark.faults
def test_ranks_that_see_the_disk_write_together_and_serve_those_that_do_not(
    tmp_path, model, monkeypatch
):
    for node in ("node-0", "node-1"):
        (tmp_path / node).mkdir()
    code = ON_TWO_NODES.format(folder=tmp_path, shard_bytes=SMALL_SHARD_BYTES)
    (tmp_path / "own.py").write_text(code)
    job = write_job(tmp_path, model, train=TRAIN, algorithm={"type": "own.py:OnTwoNodes"})
    stages = Stages(job)
    one, step = LocalTrainer(stages.job_stages), rollouts_of(stages)
    expected, report = Report(), Report()
    monkeypatch.setattr(checkpoint, "SHARD_BYTES", SMALL_SHARD_BYTES)
    monkeypatch.chdir(tmp_path / "node-0")
    one.update(step, Report(), 2)
    checkpoint_of(one, OWN_DISK / "alone")
    one.update(step, expected, 2)

    with ranks_for(stages, 3) as three:
        three.load_checkpoint(OWN_DISK / "alone")
        checkpoint_of(three, OWN_DISK / "on-one-node")
        checkpoint_of(three, tmp_path / "shared")
        monkeypatch.setattr(tempfile, "tempdir", str(OWN_DISK))
        three.update(step, report, 2)

    assert report.metrics == pytest.approx(expected.metrics, rel=1e-5, abs=1e-5)
    for folder in (OWN_DISK / "on-one-node", tmp_path / "shared"):
        assert files_of(folder) == files_of(OWN_DISK / "alone")
    writers = {tuple(json.loads(line)) for line in (tmp_path / "writers").read_text().splitlines()}
    assert writers == {("on-one-node", 0), ("on-one-node", 1), *(("shared", n) for n in range(3))}
