"""The entropy bonus, GDPO and distillation against their formulas."""

import random

import pytest
import torch

from rollq.schemas.errors import InputError
from rollq.schemas.job_file import load_job
from tests import oracle
from tests.drivers import train
from tests.pipeline.algorithms import published
from tests.pipeline.algorithms.test_algorithms import (
    add_noisy_rollouts,
    as_published,
    assert_matches,
    watch_scores,
)
from tests.pipeline.bench import Bench
from tests.tiny import make_model, write_job

TWO_REWARDS = [
    {"type": "regex", "pattern": "a", "name": "small", "weight": 2.0},
    {"type": "regex", "pattern": "b", "name": "large", "weight": 0.5},
]
GDPO = {"normalise_each_reward": True}


@pytest.mark.parametrize(("model_type", "tokens"), [("llama", 1), ("gemma2", 99), ("opt", 99)])
def test_the_entropy_bonus_follows_its_formula(tmp_path, device, model_type, tokens):
    bench = Bench(
        tmp_path,
        make_model(tmp_path / "model", model_type),
        device,
        stale=True,
        algorithm={"entropy_bonus": 0.7},
        train={"micro_batch_tokens": tokens},
    )
    add_noisy_rollouts(bench)
    seen = watch_scores(bench)
    metrics = bench.run()
    rollouts = as_published(bench, seen)
    for rollout in rollouts:
        rollout.entropies = oracle.entropy(bench.own, rollout.prompt_ids, rollout.response_ids)
    loss = published.grpo_with_entropy_bonus(rollouts, 0.7)
    assert metrics["update/loss"] == pytest.approx(loss.item(), abs=device.within(1e-5, 0.01))
    # The oracle's entropies are not moved to the stage's rounded ones, as its log-probs are.
    assert_matches(bench, metrics | {"update/loss": loss.item()}, loss)


def test_the_bonus_raises_entropy_where_no_reward_differs_under_both_plans(tmp_path, model):
    rewards = [{"type": "regex", "pattern": "never"}]
    job = write_job(tmp_path, model, rewards=rewards, algorithm={"entropy_bonus": 0.1})
    settings = ["train.steps=8", "generate.temperature=0.7"]
    fused, separate = train(job, *settings), train(job, *settings, "train.recompute=separate")
    assert (fused.state.plan, separate.state.plan) == ("fused", "separate")
    entropies = fused.metric("logprob/entropy")
    assert entropies[-1] > entropies[0] + 0.3
    assert fused.metric("update/loss")[0] == pytest.approx(-0.1 * entropies[0], abs=1e-6)
    norms = [run.metric("update/grad_norm")[0] for run in (fused, separate)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-5)


def gdpo_bench(tmp_path, model, *device, scale=100.0, **algorithm):
    bench = Bench(
        tmp_path, model, *device, stale=True, algorithm=GDPO | algorithm, rewards=TWO_REWARDS
    )
    add_noisy_rollouts(bench)
    chance = random.Random(1)
    for row in bench.rows:
        small, large = chance.random(), scale * chance.random()
        row |= {"score_small": small, "score_large": large, "reward": 2 * small + large / 2}
    return bench


def test_gdpo_follows_its_paper(tmp_path, model, device):
    bench = gdpo_bench(tmp_path, model, device)
    seen = watch_scores(bench)
    metrics = bench.run()
    weights = {"small": 2.0, "large": 0.5}
    assert_matches(bench, metrics, published.gdpo(as_published(bench, seen), weights))


def test_gdpo_does_not_depend_on_a_rewards_scale_and_passes_over_the_unscored(tmp_path, model):
    def advantages(scale):
        bench = gdpo_bench(tmp_path, model, scale=scale)
        bench.rows[0] |= {"reward": None, "score_small": None}
        bench.rows[-1] |= {"score_large": None}
        bench.run()
        return torch.tensor([row["advantage"] for row in bench.out])

    found = advantages(1e2)
    torch.testing.assert_close(found, advantages(1e6), atol=1e-3, rtol=0)
    assert found[0] == 0
    assert (found[1:].mean(), found[1:].std()) == pytest.approx((0, 1), abs=1e-3)


def test_gdpo_takes_the_length_penalty_for_one_more_reward(tmp_path, model):
    bench = Bench(tmp_path, model, algorithm=GDPO | {"overlong_buffer": 0.5})
    for length in (2, 8):
        bench.add(1.0, length)
    bench.run()
    assert [row["advantage"] for row in bench.out] == pytest.approx([0.707, -0.707], abs=1e-3)


@pytest.mark.parametrize("other", [{"type": "dr_grpo"}, {"kl_in": "reward", "beta": 0.1}])
def test_gdpo_is_refused_beside_what_it_would_override(tmp_path, model, other):
    with pytest.raises(InputError, match=r"normalise_each_reward: .* Set algorithm\.advantage="):
        load_job(write_job(tmp_path, model, algorithm=GDPO | other))


@pytest.mark.parametrize("tokens", [1, 1000])
@pytest.mark.parametrize("with_rewards", [False, True])
def test_distillation_follows_its_formula(tmp_path, model, device, with_rewards, tokens):
    algorithm = {"type": "distill", "teacher": str(model), "teacher_weight": 0.6}
    sections = {"train": {"micro_batch_tokens": tokens}} | ({} if with_rewards else {"rewards": []})
    bench = Bench(tmp_path, model, device, stale=True, algorithm=algorithm, **sections)
    add_noisy_rollouts(bench)
    chance = random.Random(1)
    for row in bench.rows:
        row["teacher_logprobs"] = [old + chance.gauss(0, 1) for old in row["logprobs"]]
        row["reward"] = row["reward"] if with_rewards else None
    seen = watch_scores(bench)
    metrics = bench.run()
    rollouts = as_published(bench, seen)
    assert_matches(bench, metrics, published.distillation(rollouts, 0.6, with_rewards))
    gaps = [a - b for r in rollouts for a, b in zip(r.old, r.teacher_logprobs, strict=True)]
    assert metrics["logprob/teacher_kl"] == pytest.approx(oracle.mean(gaps), abs=1e-6)
