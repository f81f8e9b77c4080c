"""The update on several ranks, with FSDP2 on gloo or NCCL, against the update in one process."""

import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from rollq.pipeline.training.ranks import group, launch
from rollq.pipeline.training.ranks.nodes import Nodes
from rollq.pipeline.training.ranks.shares import share_out
from rollq.pipeline.training.trainer import LocalTrainer, StartOver
from rollq.schemas.errors import InputError
from rollq.schemas.report import Report
from tests.drivers import Stages
from tests.tiny import make_model, write_job

# AdamW turns the rounding of a tiny gradient into a whole step, unless its epsilon is large.
UNEVEN = {"prompts_per_step": 3, "micro_batch_tokens": 20, "adam_epsilon": 1e-3}
PPO = ["algorithm={type: ppo, target_kl: 1.0}", "train.passes=2", "train.minibatches=2"]
pytestmark = pytest.mark.faults

GPUS = pytest.param(PPO, marks=pytest.mark.gpu, id="gpus")


@contextlib.contextmanager
def ranks_for(stages, count=2):
    trainer = group.RankGroup(launch.listen(Nodes(count)), Nodes(count), "job", stages.inputs)
    try:
        yield trainer
    finally:
        trainer.stop()


def state_of(trainer, folder):
    """Saves a trainer's version and checkpoint, and returns the tensors of each file."""
    (folder / "version").mkdir(parents=True)
    trainer.mark_trained(folder.name)
    trainer.copy_weights()(folder / "version")
    trainer.save_checkpoint(folder)
    return [load_file(file) for file in sorted(folder.rglob("*.safetensors"))]


@given(st.lists(st.integers(1, 9), max_size=30), st.integers(1, 5), st.integers(1, 20))
def test_every_rank_gets_as_many_micro_batches_and_a_fair_share(items, ranks, limit):
    shares = share_out(items, ranks, limit, lambda previous, item: item)
    assert len(shares) == ranks
    assert len(set(map(len, shares))) == 1
    assert [item for share in shares for some, _ in share for item in some] == items
    assert all(size == sum(some) <= max(limit, *some[:1], 0) for s in shares for some, size in s)
    assert max(sum(size for _, size in share) for share in shares) <= sum(items) / ranks + 9


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param([*PPO, "train.activation_checkpointing=true"], id="ppo"),
        # One pair, so that a rank has nothing to do.
        pytest.param(["algorithm=online_dpo", "train.prompts_per_step=1", "lora.rank=3"], id="dpo"),
        pytest.param([*PPO, "model=plain"], id="plain-path"),
        GPUS,
    ],
)
def test_two_ranks_train_like_one_and_either_goes_on_from_the_others_checkpoint(
    request, tmp_path, model, overrides
):
    if request.node.get_closest_marker("gpu") and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    make_model(tmp_path / "plain", "opt")
    stages = Stages(write_job(tmp_path, model, train=UNEVEN), *overrides)
    steps = [stages.logprob(stages.reward(stages.generate(step))) for step in (1, 2)]
    one, reports = LocalTrainer(stages.job_stages), (Report(), Report())
    with ranks_for(stages) as two:
        alone, spread = (t.update(steps[0], r, 2) for t, r in zip((one, two), reports, strict=True))
        assert reports[1].metrics == pytest.approx(reports[0].metrics, abs=1e-5)
        assert reports[0].metrics["update/grad_norm"] > 0.01
        assert spread["advantage"].to_pylist() == pytest.approx(
            alone["advantage"].to_pylist(), abs=1e-5
        )
        first = state_of(one, tmp_path / "one"), state_of(two, tmp_path / "two")
        torch.testing.assert_close(*first, atol=1e-5, rtol=1e-4)
        for trainer, other in ((one, "two"), (two, "one")):
            trainer.update(steps[0], Report(), 2)  # So that loading has something to undo.
            trainer.load_checkpoint(tmp_path / other)
        torch.testing.assert_close(state_of(two, tmp_path / "loaded"), first[0], atol=0, rtol=0)
        for trainer in (one, two):
            trainer.update(steps[1], Report(), 2)
        second = state_of(one, tmp_path / "one-2"), state_of(two, tmp_path / "two-2")
        torch.testing.assert_close(*second, atol=2e-5, rtol=1e-4)
    # The second step must have moved the weights by far more than those tolerances.
    version_1, version_2 = first[0][1], second[0][1]
    changes = [(version_2[name] - weight).abs().max() for name, weight in version_1.items()]
    assert max(changes) > 1e-3


CRAMPED = """
import torch, rollq
class Cramped(rollq.Grpo):
    def loss(self, batch):
        rank = torch.distributed.is_initialized() and torch.distributed.get_rank()
        if rank == 1 and len(batch.samples) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().loss(batch)
"""


def test_ranks_that_ran_out_of_memory_start_again_smaller_and_bfloat16_has_no_false_ratio(tmp_path):
    (tmp_path / "own.py").write_text(CRAMPED)
    job = write_job(
        tmp_path, make_model(tmp_path / "model", "opt"), algorithm={"type": "own.py:Cramped"}
    )
    sizes = ["train={prompts_per_step: 2, passes: 2, learning_rate: 0}", "model.dtype=bfloat16"]
    tight = ["algorithm.epsilon_low=1e-4", "algorithm.epsilon_high=1e-4"]
    stages = Stages(job, *sizes, *tight)
    step = stages.logprob(stages.reward(stages.generate()))
    expected, report = Report(), Report()
    LocalTrainer(stages.job_stages).update(step, expected, 1)
    with ranks_for(stages) as two:
        with pytest.raises(StartOver):
            two.update(step, Report(), 1)
        assert not two.is_alive
        two.stop()
        two.update(step, report, 1)
    assert (report.oom_splits, report.metrics["update/clip_ratio"]) == (1, 0)
    assert report.metrics["update/grad_norm"] == pytest.approx(
        expected.metrics["update/grad_norm"], rel=0.05
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 2}, "--leader: give every node the same HOST:PORT"),
        ({"count": 2, "index": 2, "leader": "a:1"}, "count from 0 to 1"),
        ({"leader": "a:1"}, "Set --nodes too"),
    ],
)
def test_nodes_that_cannot_meet_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Nodes(**options)
