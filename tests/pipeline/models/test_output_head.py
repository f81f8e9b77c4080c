"""The chunked output head against one product in float64."""

import weakref

import numpy as np
import peft
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from rollq.pipeline.models import output_head
from rollq.pipeline.models.output_head import OutputHead, logits_per_chunk
from rollq.pipeline.models.paths import policy_for
from rollq.schemas.errors import RollqError
from tests.devices import relative_error
from tests.tiny import SHAPE

VOCABULARY = 50
WIDTH = SHAPE["hidden_size"]


def make_policy(device="cpu", dtype=torch.float32, head_dtype=None, weights=torch.float32):
    """A policy whose head has a bias."""
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", vocab_size=VOCABULARY, **SHAPE)
    model = AutoModelForCausalLM.from_config(config)
    model.lm_head.bias = torch.nn.Parameter(torch.randn(VOCABULARY))
    return policy_for(model.to(device, weights), dtype, head_dtype)


def cut_every(monkeypatch, rows):
    monkeypatch.setattr(output_head, "logits_per_chunk", lambda device_bytes: rows * VOCABULARY)


def exact(tensor):
    return tensor.detach().cpu().double().requires_grad_()


@pytest.mark.parametrize(
    ("gigabytes", "logits"), [(None, 2**25), (2, 2**25), (24, 2**27), (80, 2**29), (192, 2**29)]
)
def test_a_chunk_grows_with_the_device(gigabytes, logits):
    assert logits_per_chunk(gigabytes and gigabytes * 10**9) == logits


@pytest.mark.parametrize("head_dtype", [None, torch.float32])
@pytest.mark.parametrize("rows_per_chunk", [7, 100])
def test_a_head_with_a_bias_and_an_adapter_scores_as_one_product_does(
    device, monkeypatch, head_dtype, rows_per_chunk
):
    cut_every(monkeypatch, rows_per_chunk)
    policy = make_policy(device.type, device.dtype, head_dtype)
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["lm_head"], init_lora_weights=False)
    policy.model.config.tie_word_embeddings = False
    peft.inject_adapter_in_model(config, policy.model)
    layer = policy.model.lm_head.requires_grad_()
    hidden = torch.randn(30, WIDTH).to(device.type).requires_grad_()
    # Out of order, and some rows predict several targets and some none.
    rows, targets = np.random.default_rng(0).integers([[30], [VOCABULARY]], size=(2, 45))
    weights = torch.linspace(-1, 2, len(rows))
    inputs = [hidden, layer.weight, layer.bias, layer.lora_A.default.weight]
    inputs.append(layer.lora_B.default.weight)

    with policy.autocast():
        scores = OutputHead(policy).score(hidden, rows, targets, 0.7, entropy=True)
    loss = (scores.logprobs.cpu() * weights).sum()
    gradients = torch.autograd.grad(loss, inputs, retain_graph=True)

    states, weight, bias, down, up = twins = list(map(exact, inputs))
    table = ((states @ (weight + 3 * up @ down).T + bias) / 0.7).log_softmax(-1)
    expected = torch.autograd.grad((table[rows, targets] * weights).sum(), twins)
    assert relative_error([scores.logprobs], [table[rows, targets]]) < device.within(1e-6, 4e-3)
    entropy = -(table.exp() * table).sum(-1)[rows]
    assert relative_error([scores.entropy], [entropy]) < device.within(1e-6, 1e-2)
    for found, wanted in zip(gradients, expected, strict=True):
        assert relative_error([found], [wanted]) < device.within(1e-5, 2e-2)
    assert relative_error(torch.autograd.grad(loss, inputs), gradients) < device.within(1e-6, 1e-3)


@pytest.mark.parametrize("gathered", [False, True], ids=["master weights", "as ranks gather them"])
def test_the_gradient_of_many_chunks_is_summed_in_float32(device, monkeypatch, gathered):
    cut_every(monkeypatch, 2)
    weights = device.dtype if gathered else torch.float32
    policy = make_policy(device.type, device.dtype, weights=weights)
    layer = policy.model.lm_head
    hidden = torch.randn(400, WIDTH).to(device.type, device.dtype)
    rows = np.arange(len(hidden))
    targets = rows % VOCABULARY

    OutputHead(policy).score(hidden, rows, targets, 1.0, entropy=False).logprobs.sum().backward()

    parts = []
    for states, tokens in zip(hidden.split(2), targets.reshape(-1, 2), strict=True):
        with policy.autocast():
            logprobs = layer(states).float().log_softmax(-1)[[0, 1], tokens]
        parts += torch.autograd.grad(logprobs.sum(), layer.weight)
    expected = [sum(part.double() for part in parts)]
    # A gathered weight's gradient is bfloat16, so it is rounded once.
    error = relative_error([layer.weight.grad], expected)
    assert error < (device.within(1e-6, 2.5e-3) if gathered else 1e-4)
    assert relative_error([sum(part.bfloat16() for part in parts)], expected) > 4 * error


def test_a_float32_head_multiplies_the_rounded_weights_without_rounding_the_result(device):
    hidden = torch.randn(70, WIDTH).to(device.type)
    errors = {}
    for head_dtype in (None, torch.float32):
        policy = make_policy(device.type, device.dtype, head_dtype)
        layer = policy.model.lm_head
        states, weight, bias = (exact(t.to(device.dtype)) for t in (hidden, *layer.parameters()))
        with policy.autocast():
            logits = OutputHead(policy).logits(hidden)
        errors[head_dtype] = relative_error([logits], [states @ weight.T + bias])
    assert errors[torch.float32] < 1e-6
    assert (errors[None] > 1e-3) == device.is_reduced


def test_a_float32_product_is_refused_for_a_head_that_is_not_linear():
    policy = make_policy(dtype=torch.bfloat16)
    policy.model.lm_head = torch.nn.Identity()
    policy.head_dtype = torch.float32
    with pytest.raises(RollqError, match=r"model\.head_dtype.*Identity\. Set it to auto"):
        OutputHead(policy)


@pytest.mark.parametrize("head_dtype", [None, torch.float32])
def test_only_two_chunks_logits_are_kept_and_no_value_is_read(monkeypatch, head_dtype):
    cut_every(monkeypatch, 10)
    policy = make_policy(dtype=torch.bfloat16, head_dtype=head_dtype)
    rows = np.arange(200)
    with FakeTensorMode(allow_non_fake_inputs=True), _Made((10, VOCABULARY)) as made:
        hidden = torch.empty(len(rows), WIDTH, requires_grad=True)
        scores = OutputHead(policy).score(hidden, rows, rows % VOCABULARY, 0.7, entropy=True)
        assert len(made.alive) == 2
        assert torch.autograd.grad(scores.logprobs.sum(), hidden)[0].shape == hidden.shape


class _Made(TorchDispatchMode):
    """Knows the storages of all tensors of one shape that are alive."""

    def __init__(self, shape):
        super().__init__()
        self._shape = shape
        self.alive = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if getattr(result, "shape", None) == self._shape:
            self.alive.add(result.untyped_storage())
        return result


@pytest.mark.parametrize(("rows", "computed"), [(20, 20), (35, 55)])
def test_the_backward_pass_computes_only_the_chunks_before_the_last_two_again(
    monkeypatch, rows, computed
):
    cut_every(monkeypatch, 10)
    policy = make_policy()
    sizes = []
    policy.model.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))
    places = np.arange(rows)
    scores = OutputHead(policy).score(torch.randn(rows, WIDTH), places, places, 1.0, entropy=True)
    scores.logprobs.sum().backward()
    assert sum(sizes) == computed
