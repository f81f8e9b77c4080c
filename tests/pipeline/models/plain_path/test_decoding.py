"""Batched decoding on the plain path against a whole forward pass of each sequence alone."""

import copy
import random

import pytest
import torch

from rollq.pipeline.engines.interface import Request
from rollq.pipeline.engines.transformers_engine import TransformersEngine
from rollq.pipeline.models.plain_path.architectures import PADDED_MODEL_TYPES
from rollq.pipeline.models.plain_path.policy import PlainPolicy
from rollq.pipeline.models.weights.loading import load_policy
from rollq.pipeline.system.memory import Budget
from tests.devices import relative_error
from tests.pipeline.engines.rig import responses_to
from tests.pipeline.models.families import load_wrapper, make_wrapper
from tests.pipeline.models.plain_path.architectures import make_pair
from tests.tiny import EOS, VOCABULARY

# Shorter than a convolution and a window, equally long, and longer.
PROMPTS = [[5], [0, 5, EOS, 7, 8], [4], [4, 9, 9, 4, 6, 6, 7, 5, 11, 4]]
# The parents of each step. They fork, swap, stay, and drop the longest.
STEPS = [[3, 1, 0, 0, 2, 3], [0, 1, 2, 3, 4, 5], [3, 2, 1, 4], [0]]
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 16.0}
LONGROPE |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}


def rows_of_each_pass(policy):
    rows = []
    embedding = policy.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    return rows


@torch.no_grad()
def decode(policy, prompts=PROMPTS):
    """Returns each step's sequences and logits, one after another."""
    choose = random.Random(0).choices
    decoder = policy.decoder(prompts, rollouts=6, new_tokens=len(STEPS) + 1)
    sequences = prompts
    seen = list(zip(sequences, decoder.logits, strict=True))
    for parents in STEPS:
        tokens = choose(range(len(VOCABULARY)), k=len(parents))
        sequences = [[*sequences[p], token] for p, token in zip(parents, tokens, strict=True)]
        decoder.advance(parents, tokens)
        seen += zip(sequences, decoder.logits, strict=True)
    return seen


@torch.no_grad()
def worst_error(seen, own):
    return max(
        relative_error([logits], [own(torch.tensor([ids]), use_cache=False).logits[0, -1]])
        for ids, logits in seen
    )


@pytest.mark.parametrize("model_type", sorted(PADDED_MODEL_TYPES))
def test_prompts_of_any_lengths_decode_in_one_pass_a_token(model_type):
    policy, own = make_pair(model_type)
    rows = rows_of_each_pass(policy)
    assert worst_error(decode(policy), own) < 1e-4
    assert rows == [1] * len(PROMPTS) + [len(parents) for parents in STEPS]
    assert "together only" not in policy.notice


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "falcon_h1", "lfm2", "mamba2", "cohere2"])
def test_no_state_leaks_between_the_rows_of_a_batch(device, model_type):
    policy, own = make_pair(model_type, device, trainable=False)
    assert worst_error(decode(policy), own) < device.within(1e-4, 0.12)


@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma4"])
def test_the_text_model_of_a_wrapper_decodes_in_batches(tmp_path, model_type):
    folder = make_wrapper(tmp_path, model_type)
    cpu = torch.device("cpu")
    policy = load_policy(str(folder), torch.float32, device=cpu)
    if not isinstance(policy, PlainPolicy):
        policy = PlainPolicy(load_wrapper(folder), torch.float32, None, "it is asked to")
    rows = rows_of_each_pass(policy)
    assert worst_error(decode(policy), load_wrapper(folder)) < 1e-4
    assert max(rows) == max(map(len, STEPS))


@pytest.mark.parametrize(
    ("model_type", "most_rows"),
    [
        pytest.param("bart", 3, id="positions from the cache's length"),
        pytest.param("minimax", 1, id="a cache of its own"),
        pytest.param("rwkv", 1, id="no cache"),
        pytest.param("moshi", 1, id="a cache that forgets what its mask shows"),
    ],
)
def test_any_other_model_stays_exact_and_says_that_it_is_slower(model_type, most_rows):
    policy, own = make_pair(model_type)
    rows = rows_of_each_pass(policy)
    assert worst_error(decode(policy), own) < 1e-4
    assert max(rows) == most_rows
    assert "together only if their prompts are equally long" in policy.notice


def test_each_row_passes_the_limit_of_longrope_by_its_own_length():
    rope = LONGROPE | {"original_max_position_embeddings": 7}
    policy, own = make_pair("llama", rope_parameters=rope, max_position_embeddings=112)
    assert worst_error(decode(policy), own) < 1e-4
    assert "that may pass 7 tokens together only" in policy.notice


@torch.no_grad()
def test_a_dynamic_rotary_embedding_follows_no_other_rows_length():
    policy, own = make_pair("llama", rope_parameters=DYNAMIC, max_position_embeddings=4)
    for ids, logits in decode(policy):
        # A new model each time, as one remembers the longest sequence that it has run.
        alone = copy.deepcopy(own)
        prompt = max((p for p in PROMPTS if ids[: len(p)] == p), key=len)
        output = alone(torch.tensor([prompt]))
        for token in ids[len(prompt) :]:
            output = alone(torch.tensor([[token]]), past_key_values=output.past_key_values)
        assert relative_error([logits], [output.logits[0, -1]]) < 1e-4


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "electra"])
def test_the_head_runs_only_on_the_last_token_of_each_prompt(model_type):
    policy, _ = make_pair(model_type)
    rows = []
    head = policy.model.get_output_embeddings()
    head.register_forward_hook(lambda _, __, logits: rows.append(logits[..., 0].numel()))
    with torch.no_grad():
        policy.decoder(PROMPTS, rollouts=4, new_tokens=1)
    assert sum(rows) == len(PROMPTS)


def test_a_hybrids_response_depends_on_its_seed_and_not_on_its_neighbours():
    policy, _ = make_pair("qwen3_5_text")
    requests = [
        Request(prompt, seed, 8, frozenset({EOS, 6})) for seed, prompt in enumerate(PROMPTS * 2)
    ]

    def responses(at_once):
        engine = TransformersEngine(lambda version: policy, str, Budget(at_once))
        return [list(r.token_ids) for r in responses_to(engine, requests)]

    together = responses(len(requests))
    assert together == responses(1)
    assert len({len(response) for response in together}) > 1
