"""The CPU's linear layer, against torch's own in float64."""

import pytest
import torch
from torch import nn

from rollq.pipeline.models.fast_path import cpu_linear
from rollq.pipeline.models.fast_path.cpu_linear import CpuLinear, PackedWeights
from tests.drivers import train
from tests.tiny import write_job

needs_onednn = pytest.mark.skipif(not cpu_linear._has_onednn(), reason="needs an x86 CPU")


@needs_onednn
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(1,), (3,), (1, 16), (2, 35), (1, 0)], ids=str)
def test_products_and_gradients_are_torchs_own(bias, shape):
    torch.manual_seed(0)
    layer = CpuLinear(37, 53, bias)
    # Not contiguous, and with a gradient that is not either.
    rows = torch.randn(*shape, 74)[..., ::2].requires_grad_()
    weights = torch.randn(*shape, 1).expand(*shape, 53)
    inputs = [rows, *layer.parameters()]
    twins = [tensor.detach().double().requires_grad_() for tensor in inputs]
    expected = nn.functional.linear(*twins)
    output = layer(rows)
    with torch.no_grad(), PackedWeights(layer, rows=16, new_tokens=100).in_use():
        assert layer.packed is not None
        packed = layer(rows)
    found = [output, packed, *torch.autograd.grad(output, inputs, weights)]
    wanted = [expected, expected, *torch.autograd.grad(expected, twins, weights.double())]
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-5, check_dtype=False)
    assert layer.packed is None


def test_bfloat16_is_left_to_torch():
    layer, rows = CpuLinear(37, 53), torch.randn(5, 37)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(rows), nn.Linear.forward(layer, rows))


@needs_onednn
@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])
def test_a_job_trains_the_same_with_and_without_it(tmp_path, model, monkeypatch, lora):
    settings = {"generate": {"max_new_tokens": 32}, "train": {"adam_epsilon": 1e-3}}
    job = write_job(tmp_path, model, lora=lora, **settings)
    plain = train(job)
    monkeypatch.setattr(cpu_linear, "LEAST_WEIGHTS", 0)
    products = []
    product = cpu_linear._product
    monkeypatch.setattr(
        cpu_linear, "_product", lambda *pair: products.append(pair[1].is_mkldnn) or product(*pair)
    )
    fast = train(job)
    assert set(products) == {False, True}
    assert max(fast.metric("logprob/sampler_gap_max")) < 1e-4
    torch.testing.assert_close(fast.weights(), plain.weights(), atol=2e-5, rtol=0)
