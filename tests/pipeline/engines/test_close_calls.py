"""Requests that arrive at times of their own get the tokens that each would get alone."""

import pytest
import torch

from rollq.pipeline.engines import close_calls
from rollq.pipeline.engines.interface import Request, Sampling
from rollq.pipeline.engines.transformers_engine import Arrivals, TransformersEngine
from rollq.pipeline.models.weights.loading import load_policy
from rollq.pipeline.system.memory import Budget
from rollq.pipeline.versions import START

# Far more than float32's, so that it decides some of a few hundred draws.
ROUNDING = 0.1


@pytest.mark.parametrize(
    "sampling",
    [Sampling(1.0, 0, 1.0), Sampling(0.7, 5, 1.0), Sampling(1.0, 0, 0.8), Sampling(1.0, 1, 1.0)],
    ids=["plain", "top-k", "top-p", "greedy"],
)
def test_rounding_by_other_rows_changes_no_token(model, monkeypatch, sampling):
    policy = load_policy(str(model), torch.float32, device=torch.device("cpu"))
    requests = [Request([4 + seed % 9, 5 + seed % 4], seed, 6) for seed in range(36)]

    def tokens(arrivals):
        engine = TransformersEngine(lambda version: policy, str, Budget(36), arrivals)
        engine.start(START, sampling)
        for request in requests:
            engine.add(request)
        responses = {}
        while len(responses) < len(requests):
            responses |= engine.take()
        return [responses[request].token_ids.tolist() for request in requests]

    exact = tokens(None)
    logits = policy.logits
    noise = torch.Generator().manual_seed(0)

    def rounded_by_other_rows(hidden):
        result = logits(hidden)
        errors = ROUNDING * (2 * torch.rand(result.shape, generator=noise) - 1)
        return result + errors if len(hidden) > 1 else result

    monkeypatch.setattr(policy, "logits", rounded_by_other_rows)
    monkeypatch.setattr(close_calls, "ROUNDING", ROUNDING)
    assert tokens(None) != exact
    assert tokens(Arrivals(36, 6)) == exact
