"""How the transformers engine fills its rows, and what it keeps of a prompt."""

import pytest
import torch

from rollq.pipeline.engines.interface import Request
from rollq.pipeline.engines.transformers_engine import TransformersEngine
from rollq.pipeline.models.fast_path.policy import FastDecoder
from rollq.pipeline.models.weights.loading import load_policy
from rollq.pipeline.system.memory import Budget
from tests import oracle
from tests.pipeline.engines.rig import responses_to
from tests.pipeline.models.plain_path.architectures import make_pair
from tests.tiny import make_model

CPU = torch.device("cpu")
# The longest prompt leaves first, and each group has one response far longer than the other.
PROMPTS = [[4, 9, 9, 4, 6, 6, 7, 5, 11, 4], [5], [0, 5, 7, 8], [4, 6], [0, 5, 7, 9, 9, 10], [8]]
LIMITS = [(2, 3), (2, 14), (1, 14), (3, 14), (2, 14), (2, 5)]


def engine_for(policy, rows):
    return TransformersEngine(lambda version: policy, str, Budget(rows))


def pair_of(folder, path, model_type):
    if path == "plain":
        return make_pair(model_type)
    make_model(folder, model_type)
    return load_policy(str(folder), torch.float32, device=CPU), oracle.load(folder)


@pytest.mark.parametrize(
    ("path", "model_type"),
    [
        ("fast", "llama"),
        ("fast", "gemma2"),
        ("plain", "qwen3_5_text"),
        ("plain", "lfm2"),
        ("plain", "cohere2"),
        ("plain", "mamba2"),
    ],
)
def test_finished_rows_are_refilled_and_no_response_changes(tmp_path, path, model_type):
    policy, own = pair_of(tmp_path, path, model_type)
    requests = [
        Request(prompt, seed=10 * group + limit, max_new_tokens=limit)
        for group, (prompt, limits) in enumerate(zip(PROMPTS, LIMITS, strict=True))
        for limit in limits
    ]
    at_once = responses_to(engine_for(policy, len(requests)), requests)
    engine = engine_for(policy, 6)
    rows = []
    take = engine.take

    def counted_take():
        finished = take()
        rows.append(len(engine._running) + len(finished))
        return finished

    engine.take = counted_take
    refilled = responses_to(engine, requests)
    # Two batches, one after the other, would take 28 tokens.
    assert (max(rows), len(rows)) == (6, 17)
    for request, ours, theirs in zip(requests, refilled, at_once, strict=True):
        assert ours.token_ids.tolist() == theirs.token_ids.tolist()
        expected = oracle.logprobs(own, request.prompt_ids.tolist(), ours.token_ids.tolist())
        assert ours.logprobs == pytest.approx(expected.tolist(), abs=2e-4)


@torch.no_grad()
def test_a_prompts_keys_are_kept_once_for_its_group_and_dropped_with_it(model):
    policy = load_policy(str(model), torch.float32, device=CPU)
    decoder = policy.decoder([[5] * 100, [6] * 20], rollouts=8, new_tokens=3)

    def cached_tokens():
        cache = decoder._cache
        numbers = sum(t.numel() for t in [*cache._of_prompts.values(), *cache._of_slots.values()])
        # Two layers, with a key and a value of 2 heads of 8 numbers.
        return numbers / (2 * 2 * 2 * 8)

    decoder.advance([0] * 4 + [1] * 4, [4, 5, 6, 7] * 2)
    assert cached_tokens() == 2 * 100 + 8 * 3
    decoder.advance([4, 5], [4, 4])
    decoder.add([[7] * 10])
    assert cached_tokens() == 2 * 20 + 8 * 3


def test_running_out_of_memory_at_the_last_row_halves_the_whole_cache(model, monkeypatch):
    policy = load_policy(str(model), torch.float32, device=CPU)
    requests = [Request([5, 6], seed, 9 if seed == 0 else 2) for seed in range(8)]
    expected = responses_to(engine_for(policy, 8), requests)
    advance = FastDecoder.advance
    faults = [torch.OutOfMemoryError()]

    def cramped(decoder, parents, tokens):
        if len(parents) == 1 and faults:
            raise faults.pop()
        advance(decoder, parents, tokens)

    monkeypatch.setattr(FastDecoder, "advance", cramped)
    engine = engine_for(policy, 8)
    found = responses_to(engine, requests)
    assert (engine.budget.size, engine.budget.splits) == (4, 1)
    assert [r.token_ids.tolist() for r in found] == [r.token_ids.tolist() for r in expected]
