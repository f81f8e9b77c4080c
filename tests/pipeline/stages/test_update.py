"""The update stage on made-up rollouts, against the published formula."""

import math
import random

import pytest
import torch

from rollq.pipeline.algorithms.advantages import centred, standardised
from rollq.pipeline.models.optimiser import Optimiser, schedule_factor
from rollq.pipeline.models.weights.loading import load_policy
from rollq.schemas.sections.train import TrainConfig
from tests import oracle
from tests.devices import relative_error
from tests.drivers import train
from tests.pipeline.bench import Bench
from tests.tiny import make_model, write_job


def literal_loss(own, rows, **settings):
    terms = []
    for group in {row["group"] for row in rows}:
        members = [row for row in rows if row["group"] == group]
        advantages = oracle.group_advantages([row["reward"] for row in members])
        for row, advantage in zip(members, advantages, strict=True):
            new = oracle.logprobs(own, row["prompt_ids"], row["response_ids"])
            references = row.get("ref_logprobs", row["logprobs"])
            for values in zip(new, row["logprobs"], references, strict=True):
                terms.append(oracle.grpo_token_loss(*values, advantage, **settings))
    return sum(terms) / len(terms)


@pytest.mark.parametrize("micro_batch_tokens", [1, 12, 1000])
@pytest.mark.parametrize("beta", [0.0, 0.3])
def test_loss_and_gradient_follow_the_formula_for_any_cut(
    tmp_path, model, device, beta, micro_batch_tokens
):
    algorithm = {"beta": beta, "epsilon_low": 0.1, "epsilon_high": 0.3}
    settings = {"micro_batch_tokens": micro_batch_tokens}
    bench = Bench(tmp_path, model, device, stale=True, algorithm=algorithm, train=settings)
    chance = random.Random(0)
    for group, rewards in enumerate([[1, 0, 0.5], [2, 2], [0, 3]]):
        for reward in rewards:
            length = chance.randint(1, 7)
            noise = [[chance.gauss(0, 0.4) for _ in range(length)] for _ in range(2)]
            if device.is_reduced:
                # Far from the clip's bounds, across which rounding would move a token.
                noise[0] = [chance.choice([-0.5, 0.08, 0.6]) for _ in range(length)]
            bench.add(reward, length, group, log_ratio=noise[0], ref_gap=noise[1])
    metrics = bench.run()
    loss = literal_loss(bench.own, bench.rows, beta=beta, low=0.1, high=0.3)
    loss.backward()
    expected = {name: p.grad for name, p in bench.own.named_parameters()}
    assert min(metrics["update/clip_ratio_low"], metrics["update/clip_ratio_high"]) > 0
    assert metrics["update/loss"] == pytest.approx(loss.item(), abs=device.within(1e-5, 1e-2))
    assert relative_error([bench.gradient[name] for name in expected], expected.values()) < 0.05
    if not device.is_reduced:
        torch.testing.assert_close(bench.gradient, expected, atol=1e-5, rtol=1e-4)
    norm = torch.cat([gradient.flatten() for gradient in expected.values()]).norm().item()
    assert metrics["update/grad_norm"] == pytest.approx(norm, rel=device.within(1e-4, 3e-2))


def test_a_whole_job_equals_a_plain_training_loop(tmp_path, model):
    settings = {"passes": 2, "max_grad_norm": 0.1, "weight_decay": 0.5, "adam_epsilon": 1e-4}
    settings |= {"schedule": "linear", "warmup_steps": 2, "steps": 4}
    finished = train(write_job(tmp_path, model, algorithm={"beta": 0.2}, train=settings))
    own, reference = oracle.load(model), oracle.load(model)
    groups = [{"params": [p], "weight_decay": 0.5 * (p.ndim > 1)} for p in own.parameters()]
    optimiser = torch.optim.AdamW(groups, eps=1e-4)
    for step, rate in enumerate([0.005, 0.01, 0.01, 0.005], start=1):
        rows = finished.rollouts(step)
        for row in rows:
            for column, source in (("logprobs", own), ("ref_logprobs", reference)):
                row[column] = oracle.logprobs(
                    source, row["prompt_ids"], row["response_ids"]
                ).tolist()
        for _ in range(2):
            optimiser.zero_grad()
            literal_loss(own, rows, beta=0.2).backward()
            torch.nn.utils.clip_grad_norm_(own.parameters(), 0.1)
            for group in optimiser.param_groups:
                group["lr"] = rate
            optimiser.step()
    assert max(finished.metric("update/clip_ratio")) > 0
    torch.testing.assert_close(finished.weights(), dict(own.named_parameters()), atol=2e-5, rtol=0)


def test_each_pass_trains_on_every_group_once_in_minibatches(tmp_path, model, monkeypatch):
    bench = Bench(tmp_path, model, train={"passes": 3, "minibatches": 2})
    seen = []
    for group in range(4):
        bench.add(0, group=group)
        bench.add(1, group=group)
    score = bench.policy.score

    def spy(rollouts, *rest, **options):
        seen.append(sorted(rollout.prompt[1] - 5 for rollout in rollouts))
        return score(rollouts, *rest, **options)

    monkeypatch.setattr(bench.policy, "score", spy)
    bench.run()
    assert [len(minibatch) for minibatch in seen] == [4] * 6
    assert all(sorted(seen[i] + seen[i + 1]) == [0, 0, 1, 1, 2, 2, 3, 3] for i in (0, 2, 4))
    assert not seen[0] == seen[2] == seen[4]


def test_the_token_mean_is_over_the_minibatch_and_not_a_mean_of_means(tmp_path, model):
    bench = Bench(
        tmp_path, model, algorithm={"beta": 4 / (math.e - 2)}, train={"micro_batch_tokens": 1}
    )
    bench.add(0, length=1, ref_gap=1.0)
    bench.add(0, length=3)
    assert bench.run()["update/loss"] == pytest.approx(1, abs=1e-4)


def test_equal_rewards_give_advantages_of_exactly_0():
    assert standardised([0.35] * 8) == standardised([0.1] * 3) + [0] * 5 == [0] * 8


def test_an_unscored_rollout_is_left_out_of_the_baseline_and_counted(tmp_path, model):
    assert centred([1, None, 3]) == [-1, 0, 1]
    bench = Bench(tmp_path, model)
    for reward in (1, None, 3):
        bench.add(reward)
    metrics = bench.run()
    assert (metrics["reward/mean"], metrics["reward/unscored_fraction"]) == (2, 1 / 3)
    assert [row["advantage"] for row in bench.out] == pytest.approx([-0.707, 0, 0.707], abs=1e-3)


def test_groups_are_found_by_id_and_not_by_position(tmp_path, model):
    bench = Bench(tmp_path, model)
    for reward, group in ((3, 0), (5, 1), (1, 0)):
        bench.add(reward, group=group)
    bench.run()
    advantages = {row["reward"]: row["advantage"] * (math.sqrt(2) + 1e-4) for row in bench.out}
    assert advantages == pytest.approx({1: -1, 3: 1, 5: 0})


def test_the_overlong_filter_changes_the_loss_and_no_statistic(tmp_path, model):
    results = []
    for enabled in (False, True):
        bench = Bench(tmp_path, model, algorithm={"overlong_filter": enabled})
        for reward, length in ((1, 5), (0, 10), (0, 10)):
            bench.add(reward, length)
        bench.add(1, length=5, truncated=True)
        results.append((bench.run(), bench.out))
    (off, rows_off), (on, rows_on) = results
    advantage = 0.5 / (math.sqrt(1 / 3) + 1e-4)
    assert off["update/loss"] == pytest.approx(advantage * (20 - 10) / 30, abs=1e-5)
    assert on["update/loss"] == pytest.approx(advantage * (20 - 5) / 25, abs=1e-5)
    assert (on["reward/mean"], round(on["reward/group_std"], 4)) == (0.5, 0.5774)
    assert all(on[name] == off[name] for name in on if not name.startswith("update/"))
    assert rows_on == [*rows_off[:3], rows_off[3] | {"loss_mask": [False] * 5}]


def test_with_every_response_filtered_no_step_is_made(tmp_path, model):
    bench = Bench(tmp_path, model, algorithm={"overlong_filter": True}, train={"weight_decay": 0.5})
    bench.add(0, truncated=True)
    bench.add(1, truncated=True)
    before = bench.weights()
    metrics = bench.run()
    assert metrics["update/skipped"] == 1
    assert all(map(math.isfinite, metrics.values()))
    assert "Raise generate.max_new_tokens" in bench.report.warnings["skipped_empty"]
    torch.testing.assert_close(bench.weights(), before, atol=0, rtol=0)


def test_clip_ratio_counts_only_tokens_that_lost_their_gradient(tmp_path, model):
    bench = Bench(tmp_path, model)
    for reward, ratio in ((1, 0.5), (0, 0.5), (1, 1.5), (0, 1.5)):
        bench.add(reward, length=1, log_ratio=math.log(ratio))
    metrics = bench.run()
    assert metrics["update/clip_ratio"] == 0.5
    assert metrics["update/clip_ratio_low"] == 0.25
    assert metrics["update/clip_ratio_high"] == 0.25
    assert metrics["update/first_ratio_gap"] == pytest.approx(0.5, abs=1e-5)


def test_a_reference_100_nats_above_the_policy_leaves_all_finite(tmp_path, model):
    bench = Bench(tmp_path, model, algorithm={"beta": 0.1})
    bench.add(0, ref_gap=[0.0, 100.0, 0.0])
    bench.add(1, log_ratio=[100.0, 0.0, 0.0])
    metrics = bench.run()
    assert all(map(math.isfinite, metrics.values()))
    assert metrics["update/skipped"] == 0
    assert metrics["update/grad_norm"] > 0


@pytest.mark.parametrize("spoilt", ["loss", "gradient"])
def test_what_is_not_finite_never_reaches_the_weights(tmp_path, model, spoilt):
    bench = Bench(tmp_path, model)
    bench.add(0, log_ratio=math.nan if spoilt == "loss" else 0.0)
    if spoilt == "gradient":
        bench.policy.model.model.norm.weight.register_hook(lambda gradient: gradient * math.inf)
    bench.add(1)
    before = bench.weights()
    assert bench.run()["update/skipped"] == 1
    torch.testing.assert_close(bench.weights(), before, atol=0, rtol=0)


def test_rollouts_without_a_gradient_are_not_run_but_momentum_still_moves(tmp_path, model):
    bench = Bench(tmp_path, model)
    bench.add(0)
    bench.add(1)
    bench.run()
    bench.rows[0]["reward"] = 1
    before = bench.weights()
    bench.gradient.clear()
    assert (bench.run()["update/skipped"], bench.gradient) == (0, {})
    assert not torch.equal(bench.weights()["model.norm.weight"], before["model.norm.weight"])


def test_dropout_is_off_in_every_stage(tmp_path):
    model = make_model(tmp_path / "model", "gpt2", resid_pdrop=0.1, attn_pdrop=0.1, embd_pdrop=0.1)
    finished = train(
        write_job(tmp_path, model, algorithm={"beta": 0.1}, train={"learning_rate": 0})
    )
    for name in ("logprob/kl", "update/first_ratio_gap", "update/clip_ratio"):
        assert finished.metric(name) == pytest.approx([0, 0, 0], abs=1e-5)


def test_small_updates_to_a_bfloat16_model_add_up(tmp_path, model):
    oracle.load(model).to(torch.bfloat16).save_pretrained(tmp_path)
    weight = load_policy(str(tmp_path), torch.bfloat16, trainable=True).model.model.norm.weight
    optimiser = Optimiser([([weight], 1e-5)], TrainConfig())
    for _ in range(100):
        weight.sum().backward()
        optimiser.step(1.0)
    assert weight[0].item() == pytest.approx(0.999, abs=1e-5)


@pytest.mark.parametrize(
    ("schedule", "warmup", "expected"),
    [
        ("constant", 0, [1, 1, 1, 1]),
        ("constant", 8, [0.125, 0.25, 0.375, 0.5]),
        ("linear", 0, [1, 0.75, 0.5, 0.25]),
        ("cosine", 1, [1, 1, 0.75, 0.25]),
    ],
)
def test_schedules(schedule, warmup, expected):
    train = TrainConfig(steps=4, schedule=schedule, warmup_steps=warmup)
    assert [schedule_factor(train, step) for step in (1, 2, 3, 4)] == pytest.approx(expected)
