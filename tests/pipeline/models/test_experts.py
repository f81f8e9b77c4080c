"""The precisions in which a bfloat16 policy's experts and routers compute."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from rollq.pipeline.models.paths import attention_for, policy_for
from tests.devices import on_devices, relative_error
from tests.pipeline.models.plain_path.architectures import make_config

pytestmark = pytest.mark.parametrize("device", on_devices(float32=False))


def make_policy(model_type, device, weights_dtype, **changes):
    config = make_config(model_type, **changes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention_for(config))
    return policy_for(model.to(device.type, weights_dtype), device.dtype)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "qwen3_5_moe_text"])
def test_master_weights_give_the_experts_results_of_their_rounded_version(device, model_type):
    results = []
    for weights_dtype in (torch.float32, torch.bfloat16):
        policy = make_policy(model_type, device, weights_dtype)
        experts = policy.body.layers[-1].mlp.experts
        hidden = torch.randn(24, policy.width).to(device.type, torch.bfloat16)
        shares, chosen = torch.rand(24, 4).to(device.type).topk(2)
        with policy.autocast():
            output = experts(hidden, chosen, shares)
        output.square().sum().backward()
        results.append([output, experts.gate_up_proj.grad, experts.down_proj.grad])
    for trained, rounded in zip(*results, strict=True):
        assert relative_error([trained], [rounded]) < 1e-4


@pytest.mark.parametrize("model_type", ["glm4_moe", "deepseek_v3"])
def test_a_router_that_asks_for_float32_picks_the_experts_of_float32(device, model_type):
    sizes = {"n_routed_experts": 128, "num_local_experts": 128, "num_experts_per_tok": 8}
    policy = make_policy(model_type, device, torch.bfloat16, **sizes)
    router = policy.body.layers[-1].mlp.gate
    hidden = torch.randn(200, policy.width).to(device.type, torch.bfloat16)
    with policy.autocast():
        *_, chosen = router(hidden)
    expected = (hidden.double() @ router.weight.double().T).topk(8).indices
    assert chosen.sort().values.tolist() == expected.sort().values.tolist()
