"""The fast and the plain path against the model's own forward pass."""

import contextlib
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

from rollq.pipeline.models import output_head
from rollq.pipeline.models.fast_path.architectures import FAST_MODEL_TYPES, why_not_fast
from rollq.pipeline.models.fast_path.kernels import cpu, masked
from rollq.pipeline.models.fast_path.policy import FastPolicy
from rollq.pipeline.models.fast_path.tree import build_tree
from rollq.pipeline.models.layers import checkpoint_activations
from rollq.pipeline.models.paths import policy_for
from rollq.pipeline.models.plain_path.policy import PlainPolicy
from rollq.pipeline.models.policy import tempered_logprobs
from rollq.pipeline.models.tokens import Tokens
from rollq.pipeline.models.weights.loading import empty_model, load_policy
from rollq.pipeline.models.weights.saving import save_weights
from rollq.schemas.errors import RollqError
from tests import fused_attention, oracle
from tests.devices import relative_error
from tests.fused_attention import fused_attention_on_cpu
from tests.pipeline.models import families
from tests.pipeline.models.fast_path.references import (
    ROLLOUTS,
    TEMPERATURE,
    gradients_of,
    loss_of,
    make_reference,
    with_every_expert,
)
from tests.tiny import EOS, VOCABULARY, make_model

DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
PLAIN = {"opt": {}, "lfm2": {}, "llama": {"rope_parameters": DYNAMIC_ROPE}}
CASES = [(name, {}, FastPolicy) for name in sorted(FAST_MODEL_TYPES)]
CASES += [(name, changes, PlainPolicy) for name, changes in PLAIN.items()]
# A CPU runs these in bfloat16: a window, soft caps, sinks, shared keys, and the plain path.
REDUCED_ON_CPU = {"qwen3", "gemma2", "gpt_oss", "gemma4_text", "opt"}
CPU = torch.device("cpu")


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(masked, "QUERIES_PER_BLOCK", 16)
    monkeypatch.setattr(cpu, "LONG_SEGMENT", 9)
    monkeypatch.setattr(output_head, "logits_per_chunk", lambda device_bytes: 10 * len(VOCABULARY))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Gives an architecture's `Reference`, which it computes once."""
    made = {}

    def find(model_type, dtype=torch.float32, **changes):
        if dtype != torch.float32:
            changes |= with_every_expert(model_type)
        key = (model_type, repr(changes))
        if key not in made:
            made[key] = make_reference(tmp_path_factory.mktemp(model_type), model_type, **changes)
        return made[key]

    return find


def skip_most_in_bfloat16_on_a_cpu(device, model_type):
    if device.type == "cpu" and device.is_reduced and model_type not in REDUCED_ON_CPU:
        pytest.skip("it would run no code that another architecture does not")


def assert_scores_are_the_models_own(policy, expected):
    scores = policy.score(ROLLOUTS, TEMPERATURE, entropy=True)
    loss_of(scores.logprobs.cpu()).backward()
    found = [scores.logprobs.cpu(), scores.entropy.cpu()]
    gradients = gradients_of(policy.model)
    if policy.dtype == torch.float32:
        torch.testing.assert_close(found, [expected.logprobs, expected.entropy], atol=3e-5, rtol=0)
        torch.testing.assert_close(gradients, expected.gradients, atol=2e-5, rtol=1e-4)
        return
    assert gradients.keys() == expected.gradients.keys()
    assert relative_error(found, [expected.logprobs, expected.entropy]) < 0.012
    assert relative_error(gradients.values(), expected.gradients.values()) < 0.07


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(("model_type", "changes", "kind"), CASES)
def test_logprobs_entropy_and_gradients_are_the_models_own(
    device, reference, model_type, changes, kind
):
    skip_most_in_bfloat16_on_a_cpu(device, model_type)
    expected = reference(model_type, device.dtype, **changes)
    on = torch.device(device.type)
    policy = load_policy(str(expected.folder), device.dtype, trainable=True, device=on)
    assert type(policy) is kind
    assert (policy.notice is None) == (kind is FastPolicy)
    assert_scores_are_the_models_own(policy, expected)


@pytest.mark.parametrize("model_type", sorted(FAST_MODEL_TYPES))
def test_the_cuda_path_gives_the_models_own_scores_in_one_call_a_layer(
    monkeypatch, reference, model_type
):
    # Gemma 2 is fused only without its soft cap.
    changes = {"attn_logit_softcapping": None} if model_type == "gemma2" else {}
    reduced = reference(model_type, torch.bfloat16, **changes)
    exact = reference(model_type, **changes)
    with fused_attention_on_cpu() as calls:
        policy = load_policy(str(reduced.folder), torch.bfloat16, trainable=True, device=CPU)
        assert policy.notice is None
        assert_scores_are_the_models_own(policy, reduced)
        layers = policy.config.num_hidden_layers
        assert calls == {"forward": layers, "backward": layers}

        monkeypatch.setattr(fused_attention, "DTYPES", [torch.float32])
        unrounded = load_policy(str(exact.folder), torch.float32, device=CPU)
        unrounded.fused_head_sizes = policy.fused_head_sizes
        assert_scores_are_the_models_own(unrounded, exact)
        assert calls == {"forward": 2 * layers, "backward": 2 * layers}


@pytest.mark.parametrize("model_type", ["qwen3", "gemma2", "gpt_oss", "gemma4_text"])
def test_activation_checkpointing_leaves_the_gradients_as_they_are(device, reference, model_type):
    expected = reference(model_type, device.dtype)
    with fused_attention_on_cpu() if device.type == "cpu" else contextlib.nullcontext():
        on = torch.device(device.type)
        policy = load_policy(str(expected.folder), device.dtype, trainable=True, device=on)
        checkpoint_activations(policy.model)
        assert_scores_are_the_models_own(policy, expected)


def test_a_policy_whose_kernel_is_broken_warns_and_still_scores_rightly(reference):
    def ignores_the_window(*arguments, scale, **window):
        return fused_attention.flash_forward(*arguments, scale=scale)

    expected = reference("qwen3")
    with fused_attention_on_cpu(forward=ignores_the_window) as calls:
        policy = load_policy(str(expected.folder), torch.bfloat16, trainable=True, device=CPU)
        assert_scores_are_the_models_own(policy, expected)
    assert "slower kernel, because FlashAttention failed its self-check" in policy.notice
    assert not calls


def test_a_policy_made_on_the_meta_device_is_fused_where_it_will_run(monkeypatch, model):
    monkeypatch.setattr("rollq.pipeline.models.fast_path.policy.find_device", lambda: CPU)
    with fused_attention_on_cpu():
        assert policy_for(empty_model(model), torch.bfloat16).fused_head_sizes == {8}


def test_only_the_layers_whose_heads_are_too_large_are_not_fused(reference):
    expected = reference("gemma4_text", global_head_dim=264)
    with fused_attention_on_cpu() as calls, torch.no_grad():
        policy = load_policy(str(expected.folder), torch.bfloat16, device=CPU)
        logprobs = policy.score(ROLLOUTS, TEMPERATURE).logprobs
    assert calls == {"forward": policy.config.layer_types.count("sliding_attention")}
    assert relative_error([logprobs], [expected.logprobs]) < 0.03


@pytest.mark.parametrize(
    ("model_type", "changes", "is_fast"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, False),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, False),
        ("gemma4_text", {"use_bidirectional_attention": "vision"}, True),
        ("llama", {"is_causal": False}, False),
    ],
)
def test_a_model_whose_text_looks_ahead_is_not_fast(model_type, changes, is_fast):
    reason = why_not_fast(AutoConfig.for_model(model_type, **changes))
    assert reason == (None if is_fast else "its attention is not causal")


def test_a_wrapper_that_leaves_out_its_text_models_scale_is_followed(tmp_path):
    folder = families.make_wrapper(tmp_path, "llava")
    text = families.config_of(folder)["text_config"]
    families.rewrite(folder, text_config=text | {"model_type": "granite", "logits_scaling": 3.0})
    own = families.load_wrapper(folder)
    rollout = ROLLOUTS[2]
    logprobs = load_policy(str(folder), torch.float32).score([rollout], 1.0).logprobs
    expected = oracle.logprobs(own, rollout.prompt, rollout.response)
    torch.testing.assert_close(logprobs.cpu(), expected.float(), atol=3e-5, rtol=0)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(("model_type", "changes", "kind"), CASES)
def test_decoding_with_forks_and_drops_gives_the_models_own_logits(
    device, reference, model_type, changes, kind
):
    skip_most_in_bfloat16_on_a_cpu(device, model_type)
    folder, own, *_ = reference(model_type, device.dtype, **changes)
    policy = load_policy(str(folder), device.dtype, device=torch.device(device.type))
    chance = random.Random(1)
    sequences = [[0, 5], [0, 5, EOS, 7, 8], [4, 9, 9, 4, 6, 6, 7, 5, 11, 4, 4, 4, 6]]
    with torch.no_grad():
        decoder = policy.decoder(sequences, rollouts=5, new_tokens=7)
        for slots in (5, 4, 5, 2, 3, 1, 1):
            expected = torch.stack([own(torch.tensor([ids])).logits[0, -1] for ids in sequences])
            if device.is_reduced:
                assert relative_error([decoder.logits], [expected]) < 0.06
            else:
                torch.testing.assert_close(decoder.logits.cpu(), expected, atol=3e-5, rtol=0)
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
    own_nodes = [range(start, stop) for start, stop, _ in tree.segments]
    assert [node for nodes in own_nodes for node in nodes] == list(range(len(prefixes)))
    for nodes, segment in zip(own_nodes, tree.segments, strict=True):
        assert segment.path[-len(nodes) :].tolist() == list(nodes)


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
