"""Training on the plain path: its log-probs and gradients, and the memory that it keeps."""

import copy
import importlib.util

import peft
import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from rollq.pipeline.models import output_head
from rollq.pipeline.models.layers import checkpoint_activations
from rollq.pipeline.models.plain_path import attention
from rollq.pipeline.models.plain_path import policy as plain_policy
from rollq.pipeline.models.plain_path.policy import PlainPolicy, plain_attention
from rollq.pipeline.models.tokens import Tokens
from rollq.pipeline.models.weights.loading import load_policy
from tests import oracle
from tests.devices import Device, relative_error
from tests.pipeline.models.families import load_wrapper, make_wrapper
from tests.pipeline.models.plain_path.architectures import make_config, make_pair
from tests.tiny import VOCABULARY

ROLLOUTS = [
    Tokens([0, 5, 7], [4, 9, 9, 4, 6, 6, 7, 5, 11, 4, 8, 13, 1]),
    Tokens([3], [1]),
    Tokens([0, 9, 9, 4, 6, 6, 7], [5, 12, 1]),
]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(attention, "QUERIES_PER_BLOCK", 6)
    monkeypatch.setattr(output_head, "logits_per_chunk", lambda device_bytes: 7 * len(VOCABULARY))


def gradients_of(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]


def assert_same_scores(policy, own, within=1e-4, gradients_within=1e-4):
    logprobs = policy.score(ROLLOUTS, 0.7).logprobs
    expected = torch.cat([oracle.logprobs(own, r.prompt, r.response, 0.7) for r in ROLLOUTS])
    weights = torch.linspace(-1, 2, len(expected))
    (logprobs.cpu() * weights).sum().backward()
    (expected * weights).sum().backward()
    assert relative_error([logprobs], [expected]) < within
    assert relative_error(gradients_of(policy.model), gradients_of(own)) < gradients_within


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param("qwen3_5_text", id="linear attention"),
        pytest.param("falcon_h1", id="Mamba beside attention, and a multiplier"),
        pytest.param("cohere2", id="a window, and a scale"),
        pytest.param("gemma2", id="two soft caps"),
        pytest.param("granite_swa", id="sinks, and a divisor"),
    ],
)
def test_logprobs_and_gradients_are_the_models_own(device, model_type):
    policy, own = make_pair(model_type, device)
    # Rounding errors add up along a recurrence.
    slack = 3 if model_type == "qwen3_5_text" else 1
    within = slack * device.within(1e-5, 0.005)
    assert_same_scores(policy, own, within, gradients_within=slack * device.within(1e-4, 0.05))


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param("opt", id="a body inside the base model"),
        pytest.param("modernbert-decoder", id="trained layers before the head"),
        pytest.param("llama4_text", id="attention in chunks"),
        pytest.param("doge", id="attention that works on its mask"),
        pytest.param("mamba2", id="no attention"),
    ],
)
def test_an_unusual_model_is_cut_after_its_body_and_checkpointed(model_type):
    policy, own = make_pair(model_type, pad_token_id=2)
    checkpoint_activations(policy.model)
    assert_same_scores(policy, own)
    assert "memory" not in policy.notice


def test_the_text_model_of_a_wrapper_is_scored_as_the_wrapper_would(tmp_path):
    folder = make_wrapper(tmp_path, "qwen3_5")
    policy = load_policy(str(folder), torch.float32, device=torch.device("cpu"))
    own = load_wrapper(folder)
    own.model.visual.requires_grad_(False)
    assert_same_scores(policy, own)
    assert "memory" not in policy.notice


def test_an_adapter_on_a_tied_head_that_is_added_later_is_trained():
    policy, own = make_pair("granite")
    config = peft.LoraConfig(r=2, target_modules=["lm_head", "v_proj"], init_lora_weights=False)
    for model in (policy.model, own):
        torch.manual_seed(0)
        with pytest.warns(UserWarning, match="tie"):
            peft.inject_adapter_in_model(copy.deepcopy(config), model)
    assert_same_scores(policy, own)


class BansItsLastInput(LlamaForCausalLM):
    """Its logits depend on more than the hidden states."""

    def forward(self, input_ids, **options):
        output = super().forward(input_ids, **options)
        output.logits = output.logits - 5 * torch.eye(len(VOCABULARY))[input_ids.cpu()]
        return output


def test_a_model_that_cannot_be_cut_computes_its_own_logits_and_says_so():
    own = BansItsLastInput(make_config("llama")).eval()
    policy = PlainPolicy(copy.deepcopy(own), torch.float32, None, "it is asked to")
    assert_same_scores(policy, own)
    assert "keeps the logits of all" in policy.notice


@pytest.mark.parametrize("model_type", ["lfm2", "electra"])
@torch.no_grad()
def test_values_come_from_the_last_hidden_state_before_each_response_token(model_type):
    policy, own = make_pair(model_type)
    expected = []
    for rollout in ROLLOUTS:
        output = own(torch.tensor([rollout.inputs]), output_hidden_states=True)
        expected.append(output.hidden_states[-1][0, len(rollout.prompt) - 1 :, 3])

    def head(hidden):
        return hidden[:, 3]

    assert relative_error([policy.values(ROLLOUTS, head)], expected) < 1e-5
    assert relative_error([policy.score(ROLLOUTS, 1.0, head=head).values], expected) < 1e-5


@torch.no_grad()
def test_a_dynamic_rotary_embedding_forgets_the_rollout_before():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    policy, own = make_pair("llama", rope_parameters=rope, max_position_embeddings=4)
    longer, _, shorter = ROLLOUTS
    logits = own(torch.tensor([shorter.inputs])).logits[0, -3:]
    expected = logits.log_softmax(-1)[range(3), shorter.response]
    assert relative_error([policy.score([longer, shorter], 1.0).logprobs[-3:]], [expected]) < 1e-5


@torch.no_grad()
def test_a_float32_head_is_finished_by_the_model_in_float32():
    reduced, _ = make_pair("granite", Device("cpu", "bfloat16"))
    policy = PlainPolicy(reduced.model, torch.bfloat16, torch.float32, "it is asked to")
    hidden = torch.randn(5, policy.width).bfloat16()
    expected = hidden.double() @ policy.model.lm_head.weight.double().T / 3
    assert relative_error([policy.logits(hidden)], [expected]) < 1e-6


def bytes_kept(compute):
    """Counts the bytes that autograd keeps for the backward pass of a computation."""
    storages = {}

    def pack(tensor):
        if isinstance(tensor, attention.LazyMask):
            storages[id(tensor)] = tensor
        else:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        compute()
    lazy = [kept for kept in storages.values() if isinstance(kept, attention.LazyMask)]
    assert all(mask.whole is None for mask in lazy)
    return sum(kept.nbytes() for kept in storages.values() if not isinstance(kept, torch.Tensor))


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "cohere2", "gemma2", "granite_swa"])
def test_the_memory_kept_for_the_backward_pass_is_linear_in_length(monkeypatch, model_type):
    monkeypatch.setattr(attention, "QUERIES_PER_BLOCK", 64)
    monkeypatch.setattr(output_head, "logits_per_chunk", lambda device_bytes: 64 * 2000)
    policy, own = make_pair(model_type, vocab_size=2000)

    def growth(compute):
        """What the second doubling of the length adds, over the first: 2 if linear, up to 4."""
        short, middle, long = (bytes_kept(lambda n=n: compute([4] * n)) for n in (128, 256, 512))
        return (long - middle) / (middle - short), (long - middle) / 256

    ratio, bytes_a_token = growth(lambda ids: policy.score([Tokens([0], ids)], 1.0))
    own_ratio, own_bytes_a_token = growth(lambda ids: oracle.logprobs(own, [0], ids))
    assert ratio == pytest.approx(2, abs=0.01)
    assert own_ratio > 2.1
    assert bytes_a_token < own_bytes_a_token - 4 * 2000


@pytest.mark.parametrize("model_type", ["cohere2", "gemma2", "granite"])
def test_no_whole_mask_is_made_even_when_layers_run_again(monkeypatch, model_type):
    monkeypatch.setattr(attention.LazyMask, "made_whole", None)
    # As for float32 on CUDA, where a causal mask is lazy too.
    monkeypatch.setattr(attention, "_fuses_grouped_heads", lambda options: False)
    blocks = []
    part = attention.LazyMask.part
    monkeypatch.setattr(
        attention.LazyMask, "part", lambda *args: blocks.append(args) or part(*args)
    )
    policy, own = make_pair(model_type)
    checkpoint_activations(policy.model)
    assert_same_scores(policy, own)
    assert max(queries.stop - queries.start for _, queries, _ in blocks) == 6


class LargestTensor(TorchDispatchMode):
    """Notes the most elements that any operation has made."""

    elements = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if isinstance(result, FakeTensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("model_type", ["cohere2", "gemma2"])
def test_no_tensor_has_a_value_for_each_pair_of_16384_tokens(monkeypatch, model_type):
    monkeypatch.setattr(attention, "QUERIES_PER_BLOCK", 2048)
    monkeypatch.setattr(output_head, "logits_per_chunk", lambda device_bytes: 2**25)
    config = make_config(model_type, num_hidden_layers=1, layer_types=["sliding_attention"])
    with FakeTensorMode(), LargestTensor() as largest:
        model = AutoModelForCausalLM.from_config(
            config, attn_implementation=plain_attention(config)
        )
        policy = PlainPolicy(model, torch.bfloat16, None, "it is asked to")
        policy.score([Tokens([0], [4] * 16384)], 1.0).logprobs.sum().backward()
    assert 16384 * 2048 <= largest.elements <= config.num_attention_heads * 16384 * 2048


def saved_storages(node, seen):
    """Yields what a graph has saved, by walking it."""
    if node is None or node in seen:
        return
    seen.add(node)
    for name in dir(node):
        saved = getattr(node, name) if name.startswith("_saved_") else None
        if isinstance(saved, torch.Tensor):
            yield saved.untyped_storage()
    for source, _ in node.next_functions:
        yield from saved_storages(source, seen)


def test_rollouts_share_one_cast_of_a_weight_and_sum_its_gradient_in_float32(device):
    policy, _ = make_pair("granite", device, intermediate_size=1000, num_hidden_layers=1)
    weight = policy.model.model.layers[0].mlp.up_proj.weight
    rollouts = [Tokens([0, first], [5, 1]) for first in range(len(VOCABULARY))]

    loss = policy.score(rollouts, 1.0).logprobs.sum()

    size = weight.numel() * device.dtype.itemsize
    kept = {s.data_ptr() for s in saved_storages(loss.grad_fn, set()) if s.nbytes() == size}
    # The gate's, the up and the down projection's.
    assert len(kept) == 3
    each = [torch.autograd.grad(policy.score([r], 1.0).logprobs.sum(), weight)[0] for r in rollouts]
    error = relative_error(torch.autograd.grad(loss, weight), [sum(each)])
    assert error < device.within(1e-5, 1e-3)
    assert relative_error([sum(part.bfloat16() for part in each)], [sum(each)]) > 2e-3


def test_the_notice_says_when_attention_cannot_run_in_blocks():
    policy, own = make_pair("bloom")
    assert_same_scores(policy, own)
    assert "by the square of a rollout's length" in policy.notice


@pytest.mark.parametrize(
    ("model_type", "device_type", "installed", "advice"),
    [
        ("qwen3_5_text", "cuda", [], "causal-conv1d flash-linear-attention"),
        ("mamba2", "cuda", ["causal_conv1d"], "mamba-ssm"),
        ("qwen3_5_text", "cuda", ["causal_conv1d", "fla"], None),
        ("qwen3_5_text", "cpu", [], None),
        ("granite", "cuda", [], None),
    ],
)
def test_the_notice_names_the_kernels_that_a_hybrid_on_a_gpu_lacks(
    monkeypatch, model_type, device_type, installed, advice
):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(make_config(model_type))
    find_spec = importlib.util.find_spec
    kernels = {name: name in installed for name in ("causal_conv1d", "fla", "mamba_ssm")}
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: kernels[name] if name in kernels else find_spec(name, *rest),
    )
    monkeypatch.setattr(plain_policy, "find_device", lambda: torch.device(device_type))
    notice = PlainPolicy(model, torch.float32, None, "it is asked to").notice
    assert notice.endswith(f"`pip install {advice}` on each GPU worker." if advice else "asked to.")
