"""Every algorithm against its published formula, and on a task that it must learn."""

import itertools
import math
import random
from functools import partial
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rollq.pipeline.algorithms.ppo import Ppo
from rollq.pipeline.algorithms.samples import Sample
from rollq.pipeline.models.tokens import Tokens
from rollq.schemas.job_file import load_job
from rollq.schemas.sections.algorithms.grpo import PRESETS
from tests import oracle
from tests.devices import each_on_devices, on_cpu, on_devices, relative_error
from tests.drivers import train
from tests.pipeline.algorithms import published
from tests.pipeline.bench import Bench
from tests.tiny import make_model, write_job

DPO = {"type": "online_dpo", "beta": 0.3}
BFLOAT16_GRADIENT_ERROR = 0.04
FORMULAS = [
    ({"aggregation": "sequence_mean", "beta": 0.3}, partial(published.grpo_by_sequence, beta=0.3)),
    ({"importance_cap": 1.2}, partial(published.grpo_with_importance_weights, cap=1.2)),
    ({"type": "dr_grpo"}, partial(published.dr_grpo, max_tokens=8)),
    ({"type": "dapo", "overlong_buffer": 0.5}, partial(published.dapo, max_tokens=8, cache=4)),
    ({"type": "gspo"}, partial(published.gspo, low=3e-4, high=4e-4)),
    ({"type": "cispo"}, partial(published.cispo, low=1, high=4)),
    ({"type": "cispo", "epsilon_high": 0.1}, partial(published.cispo, low=1, high=0.1)),
    ({"type": "rloo", "beta": 0.3}, partial(published.rloo, beta=0.3)),
    ({"type": "reinforce_pp", "beta": 0.3}, partial(published.reinforce_pp, beta=0.3)),
    (DPO, partial(published.online_dpo, beta=0.3)),
    (DPO | {"loss": "ipo"}, partial(published.online_dpo, beta=0.3, ipo=True)),
    (
        DPO | {"nll_weight": 0.5, "length_normalise": True},
        partial(published.online_dpo, beta=0.3, nll=0.5, normalise=True),
    ),
]


def add_noisy_rollouts(bench):
    chance = random.Random(0)
    for group, rewards in enumerate([[1, 0, 0.5], [2, 2], [0, 3], [1, -1, 4, 0]]):
        for reward in rewards:
            length = chance.randint(1, 8)
            noise = {
                name: [chance.gauss(0, 0.4) for _ in range(length)]
                for name in ("log_ratio", "ref_gap", "sampler_gap")
            }
            bench.add(reward, length, group, **noise)


def watch_scores(bench):
    """Returns the log-probs and values that the stage's passes come to give, by rollout's ids."""
    seen = {}
    score = bench.policy.score

    def spy(rollouts, *arguments, **options):
        scores = score(rollouts, *arguments, **options)
        lengths = [len(rollout.response_ids) for rollout in rollouts]
        for name in ("logprobs", "values"):
            column = getattr(scores, name)
            if column is not None:
                for rollout, row in zip(rollouts, on_cpu(column).split(lengths), strict=True):
                    seen[name, *rollout.prompt_ids, *rollout.response_ids] = row
        return scores

    bench.policy.score = spy
    return seen


def as_rounded(bench, seen, kind, row, exact):
    """Moves the oracle's numbers to the stage's own in bfloat16, and keeps their gradient.

    Else a token that rounding takes across a clip's edge would hide any fault of the gradient.
    """
    found = seen.get((kind, *row["prompt_ids"], *row["response_ids"]))
    if found is None or not bench.device.is_reduced:
        return exact
    assert (found - exact).abs().max() < 0.1
    return exact + (found - exact).detach()


def as_published(bench, seen):
    def logprobs(row):
        exact = oracle.logprobs(bench.own, row["prompt_ids"], row["response_ids"])
        return as_rounded(bench, seen, "logprobs", row, exact)

    return [
        SimpleNamespace(
            new=list(logprobs(row)),
            old=row["logprobs"],
            ref=row["ref_logprobs"],
            sampler=row["sampler_logprobs"],
            **row,
        )
        for row in bench.rows
    ]


def assert_matches(bench, metrics, loss):
    loss.backward()
    assert metrics["update/loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert metrics["update/grad_norm"] > 0.01
    expected = {name: parameter.grad for name, parameter in bench.own.named_parameters()}
    if bench.device.is_reduced:
        found = [bench.gradient[name] for name in expected]
        assert relative_error(found, expected.values()) < BFLOAT16_GRADIENT_ERROR
    else:
        torch.testing.assert_close(bench.gradient, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("micro_batch_tokens", [1, 1000])
@pytest.mark.parametrize(
    ("algorithm", "formula"), FORMULAS, ids=[str(case[0]) for case in FORMULAS]
)
def test_loss_and_gradient_follow_the_paper(
    tmp_path, model, device, algorithm, formula, micro_batch_tokens
):
    sizes = {"micro_batch_tokens": micro_batch_tokens}
    bench = Bench(tmp_path, model, device, stale=True, algorithm=algorithm, train=sizes)
    add_noisy_rollouts(bench)
    seen = watch_scores(bench)
    metrics = bench.run()
    assert_matches(bench, metrics, formula(as_published(bench, seen)))


@pytest.mark.parametrize(
    ("model_type", "micro_batch_tokens"), [("llama", 1), ("llama", 99), ("opt", 99)]
)
def test_ppos_loss_and_gradient_follow_the_paper(tmp_path, device, model_type, micro_batch_tokens):
    settings = {"beta": 0.3, "gamma": 0.9, "gae_lambda": 0.8, "value_weight": 0.5}
    bench = Bench(
        tmp_path,
        make_model(tmp_path / "model", model_type),
        device,
        stale=True,
        algorithm={"type": "ppo", **settings},
        train={"micro_batch_tokens": micro_batch_tokens},
    )
    add_noisy_rollouts(bench)
    torch.manual_seed(0)
    before = torch.randn(32) / 10
    now = (torch.randn(32) / 10).requires_grad_()
    head = bench.stage.value_head
    gradients = []
    head.weight.data.copy_(before)
    head.weight.register_post_accumulate_grad_hook(lambda p: gradients.append(on_cpu(p.grad)))
    seen = watch_scores(bench)
    prepare = bench.stage.algorithm.prepare

    def then_move_the_head(samples):
        for one in samples:
            key = ("old_values", *one.tokens.prompt_ids, *one.tokens.response_ids)
            seen[key] = torch.tensor(one.values)
        head.weight.data.copy_(now.detach())
        return prepare(samples)

    bench.stage.algorithm.prepare = then_move_the_head
    metrics = bench.run()
    rollouts = as_published(bench, seen)
    for r in rollouts:
        ids = torch.tensor([r.prompt_ids + r.response_ids])
        hidden = bench.own.base_model(ids).last_hidden_state[0, len(r.prompt_ids) - 1 : -1]
        hidden = hidden / hidden.square().mean(-1, keepdim=True).sqrt()
        r.values = list(as_rounded(bench, seen, "values", vars(r), hidden @ now))
        r.old_values = as_rounded(bench, seen, "old_values", vars(r), hidden @ before).tolist()
    assert_matches(bench, metrics, published.ppo(rollouts, 0.3, 0.9, 0.8, 0.2, 0.5))
    atol = device.within(1e-5, BFLOAT16_GRADIENT_ERROR * float(now.grad.abs().max()))
    torch.testing.assert_close(gradients[-1], now.grad, atol=atol, rtol=1e-4)
    assert 0 < metrics["update/value_clip_ratio"] < 1
    ratios = [x.item() for r in rollouts for x in published.ratios(r)]
    expected = fmean(x - 1 - math.log(x) for x in ratios)
    assert metrics["update/approx_kl"] == pytest.approx(expected, abs=1e-5)
    parts = metrics["update/policy_loss"] + 0.5 * metrics["update/value_loss"]
    assert metrics["update/loss"] == pytest.approx(parts, abs=1e-5)


def ppo_on(tmp_path, model, **settings):
    return Ppo(load_job(write_job(tmp_path, model, algorithm={"type": "ppo", **settings})))


def sample(reward, values, mask=None, kl=0.0):
    zeros = np.zeros(len(values))
    return Sample(
        group=0,
        tokens=Tokens([], []),
        reward=reward,
        truncated=False,
        loss_mask=np.array(mask or [True] * len(values)),
        logprobs=zeros,
        sampler_logprobs=zeros,
        ref_logprobs=zeros - kl,
        entropy=zeros,
        values=np.array(values),
    )


def test_a_masked_tokens_value_is_not_in_the_advantages(tmp_path, model):
    masked, unscored = sample(1, [0.0, 0.0, 99.0], [True, True, False]), sample(None, [5.0])
    ppo_on(tmp_path, model, whiten=False).prepare([masked, unscored])
    assert masked.advantage.tolist() == pytest.approx([0.95, 1, 0])
    assert not unscored.in_loss


@pytest.mark.parametrize(("values", "expected"), [((0, 2), 1), ((1, 1), 0), ((2, 0), -3)])
def test_explained_variance(tmp_path, model, values, expected):
    samples = [sample(reward, [float(value)]) for reward, value in zip((0, 2), values, strict=True)]
    metrics = ppo_on(tmp_path, model).prepare(samples)
    assert metrics["update/explained_variance"] == pytest.approx(expected)


@pytest.mark.parametrize(("kl", "factor"), [(3.0, 1.1), (1.1, 1.05), (0.0, 0.9)])
def test_beta_adapts_to_the_kl_of_a_response(tmp_path, model, kl, factor):
    ppo = ppo_on(tmp_path, model, target_kl=2.0, kl_horizon=2)
    betas = [ppo.prepare([sample(0, [0.0, 0.0], kl=kl)])["update/beta"] for _ in range(2)]
    assert betas == pytest.approx([0.05, 0.05 * factor])


def test_online_dpo_drops_ties_and_pairs_each_response_with_its_own_reference(tmp_path, model):
    bench = Bench(tmp_path, model, algorithm={"type": "online_dpo"})
    for entropy, (group, reward) in enumerate([(0, 1), (0, 1), (1, 0), (1, 1), (1, None)]):
        bench.add(reward, length=2 + entropy, group=group)
        bench.rows[-1]["entropy"] = [entropy] * (2 + entropy)
    metrics = bench.run()
    assert [row["advantage"] for row in bench.out] == [0, 0, -1, 1, 0]
    expected = {"loss": math.log(2), "pairs": 1, "tie_fraction": 0.5, "margin": 0, "accuracy": 0}
    assert {name: metrics[f"update/{name}"] for name in expected} == pytest.approx(
        expected, abs=1e-5
    )
    entropies = [metrics[f"logprob/{kind}entropy"] for kind in ("chosen_", "rejected_", "")]
    assert entropies == [3, 2, (3 + 8 + 15 + 24) / 20]


def test_online_dpos_margin_and_accuracy_are_means_over_pairs(tmp_path, model, device):
    bench = Bench(
        tmp_path, model, device, stale=True, algorithm=DPO, train={"micro_batch_tokens": 1}
    )
    for group, gap in enumerate([-1.0, -2.0, 1.0]):
        bench.add(1, group=group, ref_gap=gap)
        bench.add(0, group=group)
    metrics = bench.run()
    assert metrics["update/margin"] == pytest.approx(
        0.3 * (3 + 6 - 3) / 3, abs=device.within(1e-4, 0.03)
    )
    assert metrics["update/accuracy"] == pytest.approx(2 / 3)


def test_importance_weights_are_logged_over_all_tokens_with_or_without_a_gradient(
    tmp_path, model, device
):
    bench = Bench(tmp_path, model, device, stale=True, algorithm={"importance_cap": 2.0})
    for group, reward, weight in [(0, 0, 0.5), (0, 1, 3.0), (1, 1, 1.0), (1, 1, 1.5)]:
        bench.add(reward, group=group, sampler_gap=math.log(weight))
    metrics = bench.run()
    assert metrics["update/importance_weight"] == pytest.approx(1.25, abs=1e-5)
    assert metrics["update/importance_capped_fraction"] == 0.25


@pytest.mark.parametrize("kind", [*PRESETS, "ppo", "online_dpo"])
def test_a_step_with_nothing_to_learn_from_stays_finite(tmp_path, model, kind):
    bench = Bench(tmp_path, model, algorithm={"type": kind})
    bench.add(None)
    bench.add(None)
    assert all(value is None or math.isfinite(value) for value in bench.run().values())
    assert bench.gradient == {}


@pytest.mark.parametrize(
    ("device", "kind", "weights"),
    each_on_devices(
        itertools.product([*PRESETS, "ppo", "online_dpo"], ["full", "lora"]),
        on_cpu_in_bfloat16=lambda *case: case == ("grpo", "full"),
    ),
    ids=str,
)
def test_every_algorithm_learns_a_toy_task(tmp_path, model, device, kind, weights):
    # A share and not a count, which would pay for the length that DAPO penalises.
    code = "def share_of_a(completions): return [c.count('a') / (len(c) or 1) for c in completions]"
    # DAPO has to learn to stop in time as well.
    sections = {
        "algorithm": {"type": kind},
        "lora": {"rank": 4} if weights == "lora" else None,
        "train": {"steps": 35 if kind == "dapo" else 20},
    }
    job = write_job(tmp_path, model, code=code, **sections)
    rewards = train(job, f"model.dtype={device.dtype_name}").metric("reward/mean")
    assert rewards[0] < 0.25
    assert fmean(rewards[-5:]) > 0.45, rewards


def test_ppos_critic_explains_a_return_that_the_prompt_decides(tmp_path, model):
    code = "def share_of_a(prompts): return [float('c' in prompt) for prompt in prompts]"
    algorithm = {
        "type": "ppo",
        "gae_lambda": 1.0,
        "critic_learning_rate": 0.01,
        "value_weight": 1.0,
    }
    sizes = {"prompts_per_step": 32, "steps": 25, "learning_rate": 1e-3}
    job = write_job(tmp_path, model, code=code, algorithm=algorithm, train=sizes)
    finished = train(job, "generate.rollouts_per_prompt=1")
    explained = finished.metric("update/explained_variance")
    assert explained[0] == pytest.approx(0)
    assert min(explained[-3:]) > 0.5
    assert set(finished.weights()) == {name for name, _ in oracle.load(model).named_parameters()}


def test_dynamic_sampling_fills_a_step_with_groups_whose_rewards_differ(tmp_path, model):
    code = """
    def share_of_a(prompts, completions):
        return [c.count("a") * ("c" in p) for p, c in zip(prompts, completions)]
    """
    job = write_job(tmp_path, model, code=code, algorithm={"type": "dapo"}, train={"steps": 4})
    finished = train(job, "generate.prompts_per_batch=3")
    assert max(finished.metric("generate/rounds")) > 1
    for record in finished.records:
        rows, rounds = finished.rollouts(record.step), int(record.metrics["generate/rounds"])
        groups = [rows[start : start + 4] for start in range(0, len(rows), 4)]
        assert [group[0]["group"] for group in groups] == list(range(4 * rounds))
        differing = [g[0]["group"] for g in groups if len({row["reward"] for row in g}) > 1]
        assert sorted({row["group"] for row in rows if any(row["loss_mask"])}) == differing[:4]
        assert len(differing) >= 4 or rounds == 4
        assert sum(group < 4 * (rounds - 1) for group in differing) < 4
        assert record.metrics["reward/mean"] == pytest.approx(fmean(row["reward"] for row in rows))


@pytest.mark.parametrize("device", on_devices(float32=False), ids=str)
@pytest.mark.parametrize("kind", ["gspo", "online_dpo"])
def test_in_bfloat16_rounding_is_not_taken_for_a_change_of_policy(tmp_path, model, device, kind):
    sizes = {"learning_rate": 0, "minibatches": 2, "steps": 2}
    job = write_job(tmp_path, model, algorithm={"type": kind}, train=sizes)
    finished = train(job, "model.dtype=bfloat16")
    assert min(finished.metric("update/first_ratio_gap")) > 1e-3
    sign_of_change = "update/accuracy" if kind == "online_dpo" else "update/clip_ratio"
    assert finished.metric(sign_of_change) == [0, 0]


def test_fewer_pairs_than_minibatches_skip_nothing_and_surplus_groups_are_no_ties(tmp_path, model):
    algorithm = {"type": "online_dpo", "sampling_rounds": 2}
    for kept, minibatches in ((2, 1), (4, 4)):
        sizes = {"prompts_per_step": kept, "minibatches": minibatches}
        bench = Bench(tmp_path, model, algorithm=algorithm, train=sizes)
        for group in range(4):
            bench.add(0, group=group)
            bench.add(min(group, 1), group=group)
        metrics = bench.run()
        assert (metrics["update/tie_fraction"], metrics["update/skipped"]) == (0.25, 0)
