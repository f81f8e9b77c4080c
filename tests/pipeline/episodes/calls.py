"""Records what an engine is asked and gives, and checks a batch against that, call by call."""

from collections import defaultdict

import pytest
import torch

from rollq.pipeline.seeds import rollout_seed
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
