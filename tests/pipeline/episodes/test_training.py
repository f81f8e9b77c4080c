"""Episodes are trained on as if each call of the model had its own plain forward pass."""

import json
import statistics

import numpy as np
import pytest
import torch

from rollq.pipeline.metrics.statistics import rollout_metrics
from rollq.pipeline.models.tokens import distinct_inputs, tokens_of
from rollq.schemas.report import Report
from rollq.schemas.rollouts import check_batch, with_columns
from tests import oracle
from tests.drivers import Stages, train
from tests.pipeline.episodes.calls import (
    actions,
    check_against_calls,
    check_gradient,
    of_each_call,
    record_calls,
)
from tests.pipeline.episodes.rig import KEEPING, REWRITING, episode_job, make_caller


def sampled(job_file, *overrides):
    stages = Stages(job_file, *overrides)
    calls = record_calls(stages)
    with stages.job_stages:
        batch = stages.reward(stages.generate())
    return stages, calls, batch


@pytest.mark.parametrize(
    ("template", "model_type", "recompute"),
    [
        (KEEPING, "llama", "auto"),
        (REWRITING, "llama", "auto"),
        (REWRITING, "llama", "separate"),
        (REWRITING, "lfm2", "auto"),
    ],
    ids=["keeping", "rewriting", "rewriting-separate", "rewriting-plain-path"],
)
def test_logprobs_and_gradient_are_those_of_a_pass_for_each_call(
    tmp_path, caller, template, model_type, recompute
):
    folder = caller if model_type == "llama" else make_caller(tmp_path / "model", model_type)
    settings = {"recompute": recompute, "micro_batch_tokens": 300}
    job = episode_job(
        tmp_path,
        folder,
        data={"chat_template": template},
        generate={"rollouts_per_prompt": 8},
        train=settings,
    )
    stages, calls, batch = sampled(job)
    model = oracle.load(folder)
    trained = check_gradient(stages, batch, calls, model)
    check_batch(trained, "update", stages.job)
    rollouts = trained.to_pylist()

    assert max(rollout["turns"] for rollout in rollouts) >= 3
    assert any(rollout["later_segments"] for rollout in rollouts) == (template == REWRITING)
    assert all(rollout["loss_mask"] == rollout["action_mask"] for rollout in rollouts)
    check_against_calls(trained, calls, model, tolerance=1e-4)


def test_bfloat16_logprobs_are_as_near_as_a_plain_pass_in_bfloat16(tmp_path, caller):
    job = episode_job(tmp_path, caller, data={"chat_template": REWRITING})
    stages, calls, batch = sampled(job, "model.dtype=bfloat16")
    exact = oracle.load(caller)
    rounded = oracle.load(caller).bfloat16()
    ours, plain = [], []
    for rollout in stages.logprob(batch).to_pylist():
        own = calls[rollout["group"], rollout["rollout"]]
        expected = of_each_call(oracle.logprobs, exact, own)
        ours += (torch.tensor(actions(rollout, "logprobs")) - expected).abs().tolist()
        plain += (of_each_call(oracle.logprobs, rounded, own) - expected).abs().tolist()
    assert 0 < statistics.fmean(ours) < 2 * statistics.fmean(plain)


def test_statistics_count_only_what_the_policy_wrote(tmp_path, caller):
    job = episode_job(tmp_path, caller, data={"chat_template": REWRITING})
    stages, calls, batch = sampled(job)
    metrics = rollout_metrics(stages.logprob(batch), stages.job, [stages.report])
    model = oracle.load(caller)
    entropies = [of_each_call(oracle.entropy, model, own) for own in calls.values()]
    results = [
        message
        for messages in batch["messages"].to_pylist()
        for message in json.loads(messages)
        if message["role"] == "tool"
    ]

    assert metrics["generate/response_len_mean"] == statistics.fmean(map(len, entropies))
    assert metrics["logprob/entropy"] == pytest.approx(torch.cat(entropies).mean().item(), abs=1e-4)
    assert metrics["logprob/sampler_gap_max"] < 1e-4
    assert metrics["episode/turns_mean"] == statistics.fmean(map(len, calls.values()))
    assert metrics["episode/tool_calls"] == len(results) / len(batch) > 0
    added = sum(result["content"] == "3" for result in results)
    assert metrics["episode/tool_add/calls"] == added / len(batch)
    assert metrics["episode/tool_error_fraction"] == pytest.approx(1 - added / len(results))


ALGORITHMS = {
    "kl in the reward": {"type": "rloo", "beta": 0.1, "kl_in": "reward"},
    "kl in the loss": {"beta": 0.1, "entropy_bonus": 0.01, "importance_cap": 2.0},
    "whitened": {"type": "grpo", "advantage": "whitened", "beta": 0.1, "kl_in": "reward"},
    "sequence ratio": {"type": "gspo", "importance_cap": 2.0},
    "ppo": {"type": "ppo", "gamma": 0.9},
    "dpo": {"type": "online_dpo"},
    "distill": {"type": "distill"},
}


@pytest.mark.parametrize("algorithm", ALGORITHMS.values(), ids=ALGORITHMS)
def test_no_value_at_a_token_of_the_environment_reaches_a_result(tmp_path, caller, algorithm):
    teacher = {"teacher": str(caller)} if algorithm.get("type") == "distill" else {}
    job = episode_job(
        tmp_path,
        caller,
        data={"chat_template": REWRITING},
        algorithm=algorithm | teacher,
        train={"recompute": "separate"},
    )
    stages, _, batch = sampled(job)
    scored = stages.logprob(batch)
    masks = [np.array(mask) for mask in scored["action_mask"].to_pylist()]
    names = [name for name in scored.column_names if name.endswith(("logprobs", "entropy"))]
    noise = np.random.default_rng(0)
    spoilt = {
        name: [
            np.where(mask, row, noise.uniform(-9, 0, len(row)))
            for mask, row in zip(masks, scored[name].to_pylist(), strict=True)
        ]
        for name in names
    }
    results = []
    for given in (scored, with_columns(scored, "logprob", stages.job, spoilt)):
        report = Report()
        update = stages.job_stages.training()
        trained = update(given, report)
        metrics = rollout_metrics(trained, stages.job, []) | report.metrics
        weights = [weight.tolist() for weight in update.parameters().values()]
        results.append((metrics, trained["advantage"].to_pylist(), weights))
        stages.job_stages.stop_training()
        vars(stages.job_stages).pop("models")

    assert not all(mask.all() for mask in masks)
    assert results[0][0]["update/grad_norm"] > 0
    assert results[0] == results[1]
    if teacher:
        assert results[0][0]["logprob/teacher_kl"] == pytest.approx(0, abs=1e-5)


def test_length_penalties_count_only_what_the_policy_wrote(tmp_path, caller):
    job = episode_job(
        tmp_path, caller, rewards=[{"type": "length"}], algorithm={"overlong_buffer": 1.0}
    )
    finished = train(job)
    shares = [sum(rollout["action_mask"]) / 200 for rollout in finished.rollouts()]
    assert [-rollout["reward"] for rollout in finished.rollouts()] == pytest.approx(shares)
    assert finished.metric("update/length_penalty") == pytest.approx([statistics.fmean(shares)])


def test_a_pass_runs_each_distinct_token_once(tmp_path, caller):
    job = episode_job(tmp_path, caller, data={"chat_template": REWRITING})
    stages, calls, batch = sampled(job, "train.micro_batch_tokens=100000")
    run = []
    embedding = stages.job_stages.training().passes.policy.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, output: run.append(inputs[0].numel()))
    stages.job_stages.training().fused(batch, None, Report())
    sequences = [prompt + response[:-1] for own in calls.values() for prompt, response in own]
    prefixes = {tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)}
    assert sum(run) == len(prefixes) == distinct_inputs(tokens_of(batch))
    assert sum(run) < sum(map(len, sequences)) / 2
