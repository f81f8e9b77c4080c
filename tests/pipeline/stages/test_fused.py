"""The fused plan: against the separate one, against the formula, and after a takeover."""

import functools
import itertools
import math
from unittest import mock

import pyarrow as pa
import pytest
import torch

from rollq.pipeline.models.fast_path.policy import FastPolicy
from rollq.pipeline.training.trainer import LocalTrainer
from rollq.pipeline.versions import START, Version
from rollq.schemas import metrics
from rollq.schemas.job import STAGES
from rollq.schemas.report import Report
from rollq.schemas.rollouts import with_columns
from rollq.workers.execution.inline import run_inline
from rollq.workers.plan.units import Unit
from tests import oracle
from tests.devices import relative_error
from tests.drivers import Stages, drive, sample_batch, submit_inline, train
from tests.pipeline.training.trainers import REWARDS, checkpoint_of, ranks_for
from tests.tiny import make_model, write_job

SEPARATE = "train.recompute=separate"
# Three batches, the last of them short, and several micro-batches in each.
SECTIONS = {
    "rewards": REWARDS,
    "generate": {"prompts_per_batch": 2, "temperature": 0.8},
    # AdamW turns the rounding of a tiny gradient into a whole step, unless its epsilon is large.
    "train": {
        "prompts_per_step": 5,
        "micro_batch_tokens": 30,
        "adam_epsilon": 1e-3,
        "learning_rate": 3e-3,
    },
}
DAPO = ["algorithm={type: dapo, beta: 0.1}", "generate.rollouts_per_prompt=2"]
VARIANTS = {
    "grpo": [],
    "kl": ["algorithm={beta: 0.1, importance_cap: 2}", "generate.top_k=5"],
    "lora": ["algorithm.beta=0.1", "lora.rank=2"],
    "dapo": DAPO,
    "dr_grpo": ["algorithm={type: dr_grpo, overlong_filter: true}"],
    "gspo": ["algorithm=gspo"],
    "cispo": ["algorithm=cispo"],
    "rloo": ["algorithm=rloo"],
    "dpo": ["algorithm={type: online_dpo, sampling_rounds: 2, nll_weight: 0.1}"],
    "plain-path": ["model=plain", "algorithm.beta=0.1"],
}
COSTS = {
    name.replace("STAGE", stage)
    for name in metrics.PER_STEP
    | metrics.PER_STAGE
    | metrics.PER_LOADING_STAGE
    | metrics.PER_VERSION
    for stage in STAGES
}


@pytest.fixture
def job(tmp_path, model):
    make_model(tmp_path / "plain", "opt")
    return write_job(tmp_path, model, **SECTIONS)


def scored_batches(stages, step=1):
    """Returns a step's batches as version 0 samples them and the reward stage leaves them."""
    sample = functools.partial(sample_batch, stages.job_stages)
    numbers = range(stages.job.batches_per_step)
    return [stages.job_stages.reward(sample(step, n, START, Report()), Report()) for n in numbers]


def assert_rollouts_agree(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name, value in theirs.items():
            assert ours[name] == pytest.approx(value, abs=2e-4), name


@pytest.mark.parametrize("overrides", VARIANTS.values(), ids=VARIANTS)
def test_both_plans_give_the_same_weights_columns_and_metrics(job, overrides):
    fused, separate = train(job, *overrides), train(job, *overrides, SEPARATE)
    assert (fused.state.plan, separate.state.plan) == ("fused", "separate")
    assert min(separate.metric("update/grad_norm")[:2]) > 0.01
    torch.testing.assert_close(fused.weights(), separate.weights(), atol=2e-5, rtol=0)
    assert_rollouts_agree(fused.rollouts(), separate.rollouts())
    for ours, theirs in zip(fused.records, separate.records, strict=True):
        assert ours.metrics.keys() == theirs.metrics.keys()
        for name in ours.metrics.keys() - COSTS:
            assert ours.metrics[name] == pytest.approx(theirs.metrics[name], abs=2e-4), name


@pytest.mark.parametrize("variant", ["grpo", "kl", "lora"])
def test_in_bfloat16_both_plans_give_the_same_gradient_within_rounding(job, tmp_path, variant):
    def gradient(plan):
        settings = [*VARIANTS[variant], "model.dtype=bfloat16", f"train.recompute={plan}"]
        stages = Stages(job, *settings, "train.max_grad_norm=0")
        with stages.job_stages:
            trainer = LocalTrainer(stages.job_stages)
            batches = scored_batches(stages)
            if plan == "separate":
                batches = [stages.logprob(batch) for batch in batches]
            else:
                batches = [trainer.add_batch(batch, Report()) for batch in batches]
            trainer.update(pa.concat_tables(batches), Report(), 1)
            state = checkpoint_of(trainer, tmp_path / plan)
        return [moment for name, moment in sorted(state.items()) if name.startswith("exp_avg/")]

    assert relative_error(gradient("auto"), gradient("separate")) < 0.02


def test_the_gradient_is_that_of_the_formula(job, model, tmp_path, device):
    stages = Stages(job, f"model.dtype={device.dtype_name}", "train.max_grad_norm=0")
    with stages.job_stages:
        trainer = LocalTrainer(stages.job_stages)
        batches = [trainer.add_batch(batch, Report()) for batch in scored_batches(stages)]
        rollouts = trainer.update(pa.concat_tables(batches), Report(), 1).to_pylist()
        state = checkpoint_of(trainer, tmp_path / "checkpoint")
    own = oracle.load(model)
    tokens = sum(len(row["response_ids"]) for row in rollouts)
    for row in rollouts:
        logprobs = oracle.logprobs(own, row["prompt_ids"], row["response_ids"], 0.8)
        assert row["logprobs"] == pytest.approx(logprobs.tolist(), abs=device.within(1e-4, 0.2))
        (-row["advantage"] * logprobs.sum() / tokens).backward()
    # After one step, AdamW's first moment is a tenth of the gradient.
    found = [10 * state[f"exp_avg/{name}"] for name, _ in own.named_parameters()]
    expected = [weight.grad for weight in own.parameters()]
    assert relative_error(found, expected) < device.within(1e-5, 0.08)


def test_each_rollout_has_one_forward_pass_a_step(job, monkeypatch):
    scored = []
    score = FastPolicy.score

    def counted(policy, rollouts, *given, **options):
        scored.extend(rollouts)
        return score(policy, rollouts, *given, **options)

    monkeypatch.setattr(FastPolicy, "score", counted)
    assert len(train(job).rollouts()) == len(scored) == 60


@pytest.mark.parametrize(
    "overrides",
    [DAPO, [*VARIANTS["lora"], "model.dtype=bfloat16"], VARIANTS["plain-path"]],
    ids=["dapo", "lora-bfloat16", "plain-path"],
)
def test_a_takeover_after_any_batch_of_a_step_gives_the_same_bits(job, overrides):
    calm = train(job, *overrides)
    for batch in (0, 1, 2):
        ledger, store, job_id = submit_inline(job, *overrides)
        first_holder = run_inline(ledger, store, job_id)
        last = Unit("logprob", 2, batch)
        while not ((entry := ledger.read(job_id).units.get(last)) and entry.output):
            next(first_holder)
        first_holder.close()
        # So the next holder also replays step 1.
        assert not ledger.read(job_id).checkpoints
        disturbed = drive(ledger, store, job_id)
        assert (disturbed.checksum, disturbed.rollouts()) == (calm.checksum, calm.rollouts())
        assert disturbed.metric("update/loss") == calm.metric("update/loss")


@pytest.mark.parametrize("fault", ["error", "nan"])
def test_a_failed_attempt_leaves_nothing_in_the_sum(job, monkeypatch, fault):
    settings = ["lora.rank=2", "checkpoint.every=1"]
    calm = train(job, *settings)
    add_batch, score = LocalTrainer.add_batch, FastPolicy.score
    calls = itertools.count(1)

    def nan_scores(*given, **options):
        scores = score(*given, **options)
        return scores._replace(logprobs=scores.logprobs * math.nan)

    def fail_in_the_second_batch_of_step_2(*given):
        if next(calls) != 5:
            return add_batch(*given)
        if fault == "error":
            raise RuntimeError("boom")
        with mock.patch.object(FastPolicy, "score", nan_scores):
            return add_batch(*given)

    monkeypatch.setattr(LocalTrainer, "add_batch", fail_in_the_second_batch_of_step_2)
    retried = train(job, *settings)
    assert (retried.metric("logprob/retries"), retried.checksum) == ([0, 1, 0], calm.checksum)


def with_other_rewards(batch, job):
    return with_columns(batch, "reward", job, {"reward": list(range(len(batch)))})


@pytest.mark.parametrize(
    "given",
    [[], [0, 1, 1, 2], [0, 1, 0, 1, 2], [2, 1, 0], [0, "1 with other rewards", 2, 1]],
    ids=str,
)
def test_the_update_is_the_same_whatever_batches_came_before_it(job, tmp_path, given):
    def checkpoint_after(numbers, folder):
        stages = Stages(job)
        with stages.job_stages:
            trainer = LocalTrainer(stages.job_stages)
            batches = dict(enumerate(scored_batches(stages)))
            step = pa.concat_tables(map(stages.logprob, batches.values()))
            batches["1 with other rewards"] = with_other_rewards(batches[1], stages.job)
            for number in numbers:
                trainer.add_batch(batches[number], Report())
            trainer.update(step, Report(), 1)
            return checkpoint_of(trainer, tmp_path / folder)

    found, expected = checkpoint_after(given, "found"), checkpoint_after([0, 1, 2], "expected")
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("failing_pass", [3, 5])
def test_running_out_of_memory_in_a_later_batch_loses_no_earlier_one(
    job, monkeypatch, failing_pass
):
    roomy = train(job, "train.steps=1")
    passes = []
    backward = torch.Tensor.backward

    def add_and_then_fail(loss):
        backward(loss)
        passes.append(loss)
        if len(passes) == failing_pass:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.Tensor, "backward", add_and_then_fail)
    tight = train(job, "train.steps=1")
    assert "ran out of memory" in tight.state.warnings["activation_checkpointing"]
    assert tight.checksum == roomy.checksum
    # The step takes five, and the update has made them all again.
    assert len(passes) >= failing_pass + 5


@pytest.mark.faults
@pytest.mark.parametrize("variant", ["kl", "lora"])
def test_two_ranks_agree_with_the_separate_plan_and_a_replay_on_them_has_the_same_bits(
    job, tmp_path, variant
):
    stages, apart = Stages(job, *VARIANTS[variant]), Stages(job, *VARIANTS[variant], SEPARATE)
    one = LocalTrainer(apart.job_stages)
    version = START
    steps = []
    with stages.job_stages, apart.job_stages, ranks_for(stages) as two:
        for step in (1, 2):
            sample = functools.partial(sample_batch, apart.job_stages)
            batches = [sample(step, number, version, Report()) for number in range(3)]
            batches = [apart.job_stages.reward(batch, Report()) for batch in batches]
            scored = [apart.job_stages.logprob(batch, version, Report()) for batch in batches]
            added = [two.add_batch(batch, Report()) for batch in batches]
            alone, spread = Report(), Report()
            expected = one.update(pa.concat_tables(scored), alone, 2)
            steps.append(two.update(pa.concat_tables(added), spread, 2))
            assert_rollouts_agree(steps[-1].to_pylist(), expected.to_pylist())
            assert spread.metrics == pytest.approx(alone.metrics, abs=2e-4)
            one.mark_trained(str(step))
            version = Version(step, str(step), None)
        assert steps[1]["logprobs"] != steps[1]["ref_logprobs"]
        found = checkpoint_of(two, tmp_path / "two")
        torch.testing.assert_close(
            found, checkpoint_of(one, tmp_path / "one"), atol=2e-5, rtol=1e-4
        )

        # New ranks replay step 1, and take step 2 over at its last batch.
        two.stop()
        two.update(steps[0], Report(), 2)
        assert two.add_batch(batches[2], Report()).equals(added[2])
        two.update(pa.concat_tables(added), Report(), 2)
        torch.testing.assert_close(checkpoint_of(two, tmp_path / "again"), found, atol=0, rtol=0)
