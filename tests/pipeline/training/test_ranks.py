"""The update on several ranks, with FSDP2 on gloo or NCCL, against the update in one process."""

import pytest
import torch

from rollq.pipeline.training.ranks.nodes import Nodes
from rollq.pipeline.training.trainer import LocalTrainer, StartOver
from rollq.schemas.errors import InputError, RollqError
from rollq.schemas.report import Report
from rollq.schemas.rollouts import with_columns
from tests.devices import relative_error
from tests.drivers import Stages
from tests.pipeline.training.trainers import (
    REWARDS,
    checkpoint_of,
    ranks_for,
    rollouts_of,
    state_of,
)
from tests.tiny import make_model, write_job

# AdamW turns the rounding of a tiny gradient into a whole step, unless its epsilon is large.
UNEVEN = {"prompts_per_step": 3, "micro_batch_tokens": 20, "adam_epsilon": 1e-3}
PPO = ["algorithm={type: ppo, target_kl: 1.0}", "train.passes=2", "train.minibatches=2"]
ROUNDED_COLUMNS = ("advantage", "token_advantages", "values")
pytestmark = pytest.mark.faults

GPUS = pytest.param(PPO, marks=pytest.mark.gpu, id="gpus")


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
    steps = [rollouts_of(stages, step) for step in (1, 2)]
    one, reports = LocalTrainer(stages.job_stages), (Report(), Report())
    with ranks_for(stages) as two:
        alone, spread = (t.update(steps[0], r, 2) for t, r in zip((one, two), reports, strict=True))
        assert reports[1].metrics == pytest.approx(reports[0].metrics, abs=1e-5)
        assert reports[0].metrics["update/grad_norm"] > 0.01
        exact = [name for name in alone.column_names if name not in ROUNDED_COLUMNS]
        assert spread.schema == alone.schema
        assert spread.select(exact).equals(alone.select(exact))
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


def test_ranks_have_the_gradient_of_one_process_and_load_its_checkpoint(tmp_path, model, device):
    job = write_job(tmp_path, model, rewards=REWARDS, train=UNEVEN | {"max_grad_norm": 0})
    stages = Stages(job, f"model.dtype={device.dtype_name}")
    one, step = LocalTrainer(stages.job_stages), rollouts_of(stages)
    one.update(step, Report(), 1)
    expected = checkpoint_of(one, tmp_path / "one")
    # On a single GPU, one rank still runs NCCL and FSDP.
    count = min(2, torch.cuda.device_count()) if device.type == "cuda" else 2
    with ranks_for(stages, count) as ranks:
        ranks.update(step, Report(), 1)
        found = checkpoint_of(ranks, tmp_path / "ranks")
        ranks.load_checkpoint(tmp_path / "one")
        loaded = checkpoint_of(ranks, tmp_path / "loaded")
    # After one step, AdamW's first moment is a multiple of the gradient.
    keys = [key for key in expected if key.startswith("exp_avg/")]
    error = relative_error([found[key] for key in keys], [expected[key] for key in keys])
    assert error < device.within(1e-5, 0.08)
    torch.testing.assert_close(loaded, expected, atol=0, rtol=0)


def test_a_rank_with_nothing_to_do_may_leave_some_weights_without_a_gradient(tmp_path):
    # RWKV's decay has no part in a sequence of one token, which is what such a rank runs.
    model = make_model(tmp_path / "model", "rwkv")
    job = write_job(tmp_path, model, rewards=REWARDS, train={"prompts_per_step": 1})
    stages = Stages(job, "generate.rollouts_per_prompt=5")
    step, expected, report = rollouts_of(stages), Report(), Report()
    LocalTrainer(stages.job_stages).update(step, expected, 1)
    with ranks_for(stages) as two:
        two.update(step, report, 1)
    assert expected.metrics["update/grad_norm"] > 0.01
    assert report.metrics == pytest.approx(expected.metrics, rel=1e-4, abs=1e-5)


# The second rank has room for so many rollouts, and for none without activation checkpointing.
CRAMPED = """
import torch, rollq
class Cramped(rollq.Grpo):
    def loss(self, batch):
        rank = torch.distributed.is_initialized() and torch.distributed.get_rank()
        room = {room} if self.job.train.activation_checkpointing is True else 0
        if rank == 1 and len(batch.samples) > room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().loss(batch)
"""


def cramped(folder, model, room, *overrides):
    (folder / "own.py").write_text(CRAMPED.format(room=room))
    return Stages(write_job(folder, model, algorithm={"type": "own.py:Cramped"}), *overrides)


def start_over(ranks, step):
    with pytest.raises(StartOver):
        ranks.update(step, Report(), 1)
    assert not ranks.is_alive
    ranks.stop()


def test_ranks_that_run_out_of_memory_turn_checkpointing_on_and_then_halve(tmp_path, model):
    stages = cramped(tmp_path, model, 3, "train.prompts_per_step=2")
    step, expected, report = rollouts_of(stages), Report(), Report()
    LocalTrainer(stages.job_stages).update(step, expected, 1)
    with ranks_for(stages) as two:
        start_over(two, step)
        start_over(two, step)
        two.update(step, report, 1)
    assert report.oom_splits == 1
    assert list(report.warnings) == ["activation_checkpointing"]
    assert report.metrics == pytest.approx(expected.metrics, abs=1e-5)


def test_a_single_rollout_is_refused_only_if_checkpointing_does_not_help(tmp_path, model):
    stages = cramped(tmp_path, model, 0, "train.micro_batch_tokens=1")
    step = rollouts_of(stages)
    with ranks_for(stages) as two:
        start_over(two, step)
        with pytest.raises(RollqError, match="a single rollout does not fit in memory"):
            two.update(step, Report(), 1)


def test_bfloat16_has_no_false_ratio_on_a_rank_that_gets_anothers_rollouts(tmp_path):
    job = write_job(tmp_path, make_model(tmp_path / "model", "opt"))
    sizes = ["train={passes: 3, minibatches: 2, learning_rate: 0}", "model.dtype=bfloat16"]
    stages = Stages(job, *sizes, "algorithm.epsilon_low=1e-4", "algorithm.epsilon_high=1e-4")
    step, expected, report = rollouts_of(stages), Report(), Report()
    # As if the logprob stage had rounded otherwise.
    shifted = [[value - 0.01 for value in row] for row in step["logprobs"].to_pylist()]
    step = with_columns(step, "logprob", stages.job, {"logprobs": shifted})
    LocalTrainer(stages.job_stages).update(step, expected, 1)
    with ranks_for(stages) as two:
        two.update(step, report, 1)
    assert report.metrics["update/clip_ratio"] == 0
    assert report.metrics["update/grad_norm"] == pytest.approx(
        expected.metrics["update/grad_norm"], rel=0.05
    )
    assert "plain path" in report.warnings["plain_path"]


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
