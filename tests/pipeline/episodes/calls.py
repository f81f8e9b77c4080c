"""Records what an engine is asked and gives, and checks a batch against that, call by call."""

from collections import defaultdict

import pytest
import torch

from rollq.pipeline.seeds import rollout_seed
from rollq.schemas.report import Report
from tests import oracle


def record_calls(stages):
    """Returns a list that gets the prompt and the response of each call, by group and rollout."""
    engine = stages.job_stages.engine
    take = engine.take
    job = stages.job
    owners = {
        rollout_seed(job.seed, 1, group, rollout, turn): (group, rollout)
        for group in range(job.train.prompts_per_step)
        for rollout in range(job.generate.rollouts_per_prompt)
        for turn in range(job.environment.max_turns)
    }
    calls = defaultdict(list)

    def take_and_record():
        finished = take()
        for request, response in finished.items():
            ids = request.prompt_ids.tolist(), response.token_ids.tolist()
            calls[owners[request.seed]].append(ids)
        return finished

    engine.take = take_and_record
    return calls


def actions(rollout, column):
    pairs = zip(rollout[column], rollout["action_mask"], strict=True)
    return [value for value, is_action in pairs if is_action]


def of_each_call(compute, model, own_calls):
    """Runs one plain forward pass for each call, and lays the results end to end."""
    return torch.cat([compute(model, prompt, response) for prompt, response in own_calls])


@torch.no_grad()
def check_against_calls(batch, calls, model, tolerance):
    for rollout in batch.to_pylist():
        own = calls[rollout["group"], rollout["rollout"]]
        assert rollout["turns"] == len(own)
        assert actions(rollout, "response_ids") == [id_ for _, response in own for id_ in response]
        expected = pytest.approx(of_each_call(oracle.logprobs, model, own).tolist(), abs=tolerance)
        assert actions(rollout, "logprobs") == expected
        assert actions(rollout, "sampler_logprobs") == expected


def check_gradient(stages, batch, calls, model):
    """Checks GRPO's gradient on a scored step of two groups, and returns the trained step."""
    trained, gradient = _gradient_of(stages, batch)
    rollouts = trained.to_pylist()
    loss = 0
    tokens = 0
    for group in (0, 1):
        members = [rollout for rollout in rollouts if rollout["group"] == group]
        advantages = oracle.group_advantages([rollout["reward"] for rollout in members])
        for rollout, advantage in zip(members, advantages, strict=True):
            logprobs = of_each_call(oracle.logprobs, model, calls[group, rollout["rollout"]])
            loss -= advantage * logprobs.sum()
            tokens += len(logprobs)
    (loss / tokens).backward()
    for name, weight in model.named_parameters():
        torch.testing.assert_close(gradient[name], weight.grad, atol=2e-5, rtol=1e-3)
    return trained


def _gradient_of(stages, batch):
    """Updates on a batch that has left the reward stage. Returns it, and the gradient applied."""
    update = stages.job_stages.training()
    gradient = {}
    step = update.optimiser.step

    def keep_and_step(factor, divisor):
        gradient.update({name: one.grad / divisor for name, one in update.parameters().items()})
        return step(factor, divisor)

    update.optimiser.step = keep_and_step
    if stages.job.train.recompute == "auto":
        scored = update.fused(batch, None, Report())
    else:
        scored = stages.logprob(batch)
    return update(scored, stages.report), gradient
