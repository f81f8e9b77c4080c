"""NaN or infinity from a forward pass costs one update, and spoils nothing else."""

import itertools
import json
import math
from types import SimpleNamespace

import pytest
import torch

from rollq.pipeline.models.fast_path.policy import FastPolicy
from rollq.pipeline.stages.logprob import LogprobStage
from rollq.pipeline.training.trainer import LocalTrainer
from rollq.schemas.report import Report
from rollq.schemas.rollouts import with_columns
from rollq.schemas.token_columns import arrays_of
from rollq.workers.execution.inline import run_inline
from rollq.workers.execution.runner import Runner
from rollq.workers.lifecycle.export import export_job
from tests.drivers import Stages, drive, submit_inline, train
from tests.pipeline.bench import Bench
from tests.pipeline.training.trainers import REWARDS, checkpoint_of, ranks_for, rollouts_of
from tests.tiny import write_job

PPO = {"type": "ppo", "beta": 0.1, "target_kl": 1.0}
ALGORITHMS = {
    "grpo": {"type": "grpo", "beta": 0.1, "importance_cap": 2.0},
    "kl-in-reward": {"type": "grpo", "beta": 0.1, "kl_in": "reward"},
    "whitened": {"type": "grpo", "beta": 0.1, "kl_in": "reward", "advantage": "whitened"},
    "ppo": PPO,
    "dpo": {"type": "online_dpo"},
}


def with_one(value, column, batch, job):
    """Returns the batch with a value in place of the first in a column."""
    rows = [row.copy() for row in arrays_of(batch[column])]
    rows[0][0] = value
    return with_columns(batch, "logprob", job, {column: rows})


def spoil_step_2(self, batch, version, report, recompute=LogprobStage.__call__):
    """Takes the place of `LogprobStage.__call__`."""
    batch = recompute(self, batch, version, report)
    is_hit = batch["step"][0].as_py() == 2
    return with_one(math.nan, "logprobs", batch, self._job) if is_hit else batch


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("algorithm", ALGORITHMS.values(), ids=ALGORITHMS)
def test_any_such_number_skips_the_update_and_leaves_the_metrics_finite(tmp_path, model, algorithm):
    bench = Bench(tmp_path, model, algorithm=algorithm, train={"weight_decay": 0.5})
    for reward in (0, 1, 2):
        bench.add(reward, ref_gap=0.5, sampler_gap=0.25)
    weights = bench.weights()
    state = dict(bench.stage.algorithm.state)
    sound = bench.rows[0]
    for column in ("logprobs", "entropy", "ref_logprobs", "sampler_logprobs"):
        for value in (math.nan, math.inf, -math.inf):
            bench.rows[0] = sound | {column: [value, *sound[column][1:]]}
            metrics = bench.run()
            warning = bench.report.warnings["skipped_spoilt"]
            assert f"1 of its 3 rollouts had NaN or infinity in {column}." in warning
            json.dumps(metrics, allow_nan=False)
            assert (metrics["update/skipped"], metrics["reward/mean"]) == (1, 1)
            # Those of the two other rollouts.
            assert metrics["logprob/sampler_gap_mean"] == pytest.approx(0.25, abs=1e-5)
            assert metrics["logprob/response_kl"] == pytest.approx(-1.5, abs=1e-5)
            assert all(math.isfinite(row["advantage"]) for row in bench.out)
            assert not any(any(row["loss_mask"]) for row in bench.out)
    assert bench.stage.algorithm.state == state
    torch.testing.assert_close(bench.weights(), weights, atol=0, rtol=0)
    bench.rows[0] = sound
    assert bench.run()["update/skipped"] == 0


def test_a_step_with_no_sound_rollout_has_no_metrics_of_log_probs(tmp_path, model):
    bench = Bench(tmp_path, model, algorithm={"beta": 0.1})
    for reward in (0, 1):
        bench.add(reward, log_ratio=math.nan)
    metrics = bench.run()
    assert {value for name, value in metrics.items() if name.startswith("logprob/")} == {None}


def test_a_critics_nan_is_skipped_on_replay_even_if_it_does_not_recur(tmp_path, model):
    stages = Stages(write_job(tmp_path, model, rewards=REWARDS, algorithm=PPO))
    rollouts = rollouts_of(stages)
    stage = stages.job_stages.training()

    def with_nan(module, arguments, values):
        return values.index_fill(0, torch.tensor(0), math.nan)

    with stage.value_head.register_forward_hook(with_nan):
        stored = stage(rollouts, Report())
    replay = Report()
    stage(stored, replay)
    assert "NaN or infinity in values." in replay.warnings["skipped_spoilt"]
    assert not any(stage.optimiser.state_of(weight) for weight in stage.parameters().values())


def test_a_job_goes_on_and_its_replay_and_export_are_sound(tmp_path, model, monkeypatch):
    monkeypatch.setattr(LogprobStage, "__call__", spoil_step_2)
    job = write_job(tmp_path, model, rewards=REWARDS, algorithm=PPO)
    finished = train(job)
    assert finished.metric("update/skipped") == [0, 1, 0]
    assert "The update of step 2 was skipped" in finished.state.warnings["skipped_spoilt"]
    assert finished.job_store.read_state().step == 3
    export_job(finished.job_store, finished.state, tmp_path / "out")
    lines = (tmp_path / "out/metrics.jsonl").read_text().splitlines()
    assert len([json.loads(line, parse_constant=pytest.fail) for line in lines]) == 3

    ledger, store, job_id = submit_inline(job)
    first_run = run_inline(ledger, store, job_id)
    while ledger.read(job_id).step < 2:
        next(first_run)
    first_run.close()
    assert not ledger.read(job_id).checkpoints
    assert drive(ledger, store, job_id).checksum == finished.checksum


def test_ranks_skip_what_one_process_skips(tmp_path, model):
    stages = Stages(write_job(tmp_path, model, rewards=REWARDS, algorithm=PPO))
    rollouts = with_one(math.nan, "logprobs", rollouts_of(stages), stages.job)
    one, alone, spread = LocalTrainer(stages.job_stages), Report(), Report()
    with ranks_for(stages) as two:
        one.update(rollouts, alone, 2)
        two.update(rollouts, spread, 2)
        assert (spread.metrics, spread.warnings) == (alone.metrics, alone.warnings)
        assert spread.metrics["update/skipped"] == 1
        states = checkpoint_of(one, tmp_path / "one"), checkpoint_of(two, tmp_path / "two")
    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.parametrize("recompute", ["auto", "separate"])
@pytest.mark.parametrize("attempts_hit", [1, 3])
def test_a_batch_of_nothing_but_nan_is_tried_again(
    tmp_path, model, monkeypatch, attempts_hit, recompute
):
    settings = {"steps": 1, "recompute": recompute}
    job = write_job(tmp_path, model, rewards=REWARDS, train=settings, unit={"attempts": 3})
    factors = itertools.chain([math.nan] * attempts_hit, itertools.repeat(1))
    attempt = SimpleNamespace(factor=1)
    run_stage, score = Runner._run_stage, FastPolicy.score

    def run_stage_with_a_factor(runner, loaded, state, unit, *given):
        attempt.factor = next(factors) if unit.stage == "logprob" else 1
        return run_stage(runner, loaded, state, unit, *given)

    def score_times_factor(*given, **options):
        scores = score(*given, **options)
        return scores._replace(logprobs=scores.logprobs * attempt.factor)

    monkeypatch.setattr(Runner, "_run_stage", run_stage_with_a_factor)
    monkeypatch.setattr(FastPolicy, "score", score_times_factor)
    if attempts_hit == 3:
        assert "none of a batch's log-probs is finite" in train(job, expect="failed").state.error
    else:
        finished = train(job)
        assert (finished.metric("logprob/retries"), finished.metric("update/skipped")) == ([1], [0])
