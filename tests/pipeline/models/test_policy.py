"""The fast and the plain path against the model's own forward pass."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollq.pipeline.models import output_head
from rollq.pipeline.models.fast_path.architectures import FAST_MODEL_TYPES
from rollq.pipeline.models.fast_path.cpu_linear import FewRowsLinear
from rollq.pipeline.models.fast_path.kernels import cpu, masked
from rollq.pipeline.models.fast_path.policy import FastPolicy
from rollq.pipeline.models.fast_path.tree import build_tree
from rollq.pipeline.models.plain_path.policy import PlainPolicy
from rollq.pipeline.models.policy import tempered_logprobs
from rollq.pipeline.models.tokens import Tokens
from rollq.pipeline.models.weights.loading import load_policy
from rollq.pipeline.models.weights.saving import save_weights
from rollq.schemas.errors import RollqError
from tests import oracle
from tests.tiny import EOS, VOCABULARY, make_model

DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
PLAIN = {"opt": {}, "lfm2": {}, "llama": {"rope_parameters": DYNAMIC_ROPE}}
CASES = [(name, {}, FastPolicy) for name in sorted(FAST_MODEL_TYPES)]
CASES += [(name, changes, PlainPolicy) for name, changes in PLAIN.items()]


def varied_rollouts():
    """Shared and unshared prefixes, twins, prompts of 2 and 5 tokens, and an EOS in a prompt."""
    choose = random.Random(0).choices
    prompts = [[0, 5], [0, 5, EOS, 7, 8], [0, 9, 9, 4, 6, 6, 7, 5, 11], [3]]
    rollouts = [
        Tokens(prompt, [*choose([4, 5], k=3), *choose(range(len(VOCABULARY)), k=length), EOS])
        for prompt in prompts
        for length in (0, 3, 9)
    ]
    return [*rollouts, rollouts[1], Tokens([0, 5], [EOS])]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(masked, "QUERIES_PER_BLOCK", 16)
    monkeypatch.setattr(cpu, "LONG_SEGMENT", 9)
    monkeypatch.setattr(output_head, "LOGITS_PER_CHUNK", 10 * len(VOCABULARY))


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(("model_type", "changes", "kind"), CASES)
def test_logprobs_entropy_and_gradients_are_the_models_own(tmp_path, model_type, changes, kind):
    folder = make_model(tmp_path, model_type, **changes)
    policy = load_policy(str(folder), torch.float32)
    own = oracle.load(folder)
    rollouts = varied_rollouts()
    assert type(policy) is kind
    assert (policy.notice is None) == (kind is FastPolicy)

    scores = policy.score(rollouts, 0.7, entropy=True)
    expected = torch.cat([oracle.logprobs(own, r.prompt, r.response, 0.7) for r in rollouts])
    entropy = torch.cat([oracle.entropy(own, r.prompt, r.response, 0.7) for r in rollouts])
    torch.testing.assert_close(scores.logprobs, expected.float(), atol=3e-5, rtol=0)
    torch.testing.assert_close(scores.entropy, entropy.float(), atol=3e-5, rtol=0)

    weights = torch.linspace(-1, 2, len(expected)) / len(expected)
    (scores.logprobs * weights).sum().backward()
    (expected * weights).sum().backward()
    gradients = [{n: p.grad for n, p in m.named_parameters()} for m in (policy.model, own)]
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-4)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(("model_type", "changes", "kind"), CASES)
@torch.no_grad()
def test_decoding_with_forks_and_drops_gives_the_models_own_logits(
    tmp_path, model_type, changes, kind
):
    folder = make_model(tmp_path, model_type, **changes)
    own, chance = oracle.load(folder), random.Random(1)
    sequences = [[0, 5], [0, 5, EOS, 7, 8], [4, 9, 9, 4, 6, 6, 7, 5, 11, 4, 4, 4, 6]]
    decoder = load_policy(str(folder), torch.float32).decoder(sequences, rollouts=5, new_tokens=7)
    for slots in (5, 4, 5, 2, 3, 1, 1):
        expected = torch.stack([own(torch.tensor([ids])).logits[0, -1] for ids in sequences])
        torch.testing.assert_close(decoder.logits, expected, atol=3e-5, rtol=0)
        parents = chance.choices(range(len(sequences)), k=slots)
        tokens = chance.choices(range(len(VOCABULARY)), k=slots)
        sequences = [[*sequences[p], token] for p, token in zip(parents, tokens, strict=True)]
        decoder.advance(parents, tokens)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=8))
def test_a_tree_has_each_distinct_prefix_once(sequences):
    tree = build_tree(sequences)
    prefixes = {tuple(s[:end]) for s in sequences for end in range(1, len(s) + 1)}
    assert len(tree.tokens) == len(prefixes)
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence
        for position, node in enumerate(path):
            seen = [j for j in range(node + 1) if node < tree.subtree_ends[j]]
            assert (seen, tree.positions[node]) == (path[: position + 1].tolist(), position)


def test_the_model_runs_on_distinct_tokens_and_its_head_on_response_tokens(model):
    policy = load_policy(str(model), torch.float32)
    sizes = []
    for layer in (policy.model.get_input_embeddings(), policy.model.get_output_embeddings()):
        layer.register_forward_hook(lambda _, __, output: sizes.append(output.shape[-2]))
    prompt = [0, 4, 5, 6, 7]
    policy.score([Tokens(prompt, [8, 9, 1]), Tokens(prompt, [8, 10, 1]), Tokens(prompt, [1])], 1.0)
    assert sizes == [len(prompt) + 3, 4]


def test_temperature_divides_the_logits():
    logprobs = tempered_logprobs(torch.tensor([0.0, 1.0]), 0.5)
    assert logprobs[1].item() == pytest.approx(-0.1269, abs=1e-4)


def test_a_soft_cap_of_30_turns_a_logit_of_100_into_29_924(tmp_path):
    folder = make_model(tmp_path, "gemma2", final_logit_softcapping=30.0)
    policy = load_policy(str(folder), torch.float32)
    row = policy.model.get_output_embeddings().weight[0].detach()
    hidden = 100 * row[None] / row.dot(row)
    assert policy.logits(hidden)[0, 0].item() == pytest.approx(29.924, abs=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral"])
def test_saved_weights_load_in_their_dtype_and_stay_tied(tmp_path, model_type, dtype):
    trained = load_policy(str(make_model(tmp_path / "start", model_type)), dtype, trainable=True)
    save_weights(trained.model, dtype, tmp_path / "saved")
    loaded = oracle.load(tmp_path / "saved")
    assert (trained.model.dtype, loaded.dtype) == (torch.float32, dtype)
    assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
    expected = {name: weight.to(dtype) for name, weight in trained.model.state_dict().items()}
    torch.testing.assert_close(loaded.state_dict(), expected, atol=0, rtol=0)


def test_a_checkpoint_with_weights_missing_is_refused(tmp_path):
    config = make_model(tmp_path) / "config.json"
    config.write_text(
        config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 3')
    )
    with pytest.raises(RollqError, match="would start out random"):
        load_policy(str(tmp_path), torch.float32)


@pytest.mark.gpu
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gpt2", "gemma2"])
def test_a_gpu_gives_the_same_logprobs_and_gradients(tmp_path, model_type):
    folder, rollouts = make_model(tmp_path, model_type), varied_rollouts()
    policy, own = load_policy(str(folder), torch.float32), oracle.load(folder)
    assert policy.device.type == "cuda"
    logprobs = policy.score(rollouts, 1.0).logprobs
    expected = torch.cat([oracle.logprobs(own, r.prompt, r.response) for r in rollouts])
    torch.testing.assert_close(logprobs.cpu(), expected.float(), atol=1e-3, rtol=0)
    logprobs.mean().backward()
    expected.mean().backward()
    gradients = [[p.grad.cpu() for p in m.parameters()] for m in (policy.model, own)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("bias", [False, True])
def test_the_linear_layer_for_few_rows_gives_torchs_own_for_any_number_of_rows(bias):
    torch.manual_seed(0)
    layer = FewRowsLinear(5, 7, bias)
    for count in range(1, 70):
        rows, weights = torch.randn(1, count, 5, requires_grad=True), torch.randn(1, count, 7)
        outputs = layer(rows), torch.nn.Linear.forward(layer, rows)
        torch.testing.assert_close(*outputs)
        inputs = [rows, *layer.parameters()]
        torch.testing.assert_close(*(torch.autograd.grad(o, inputs, weights) for o in outputs))
