"""How torch is set up for a GPU, in a process that is told that it has one."""

import os

import pytest
import torch

from rollq.pipeline.models import devices
from rollq.pipeline.system.vllm_setup import set_environment


@pytest.fixture
def with_gpu(monkeypatch):
    """Returns the settings that torch's allocator is given."""
    given = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", given.append)
    for name in devices.ALLOCATOR_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    devices._use_expandable_segments.cache_clear()
    yield given
    devices._use_expandable_segments.cache_clear()


def test_a_gpu_gets_expandable_segments_that_no_child_inherits_and_no_cudnn_attention(with_gpu):
    torch.backends.cuda.enable_cudnn_sdp(True)
    before = dict(os.environ)
    assert devices.find_device().type == "cuda"
    assert with_gpu == ["expandable_segments:True"]
    assert os.environ == before
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_a_users_own_allocator_settings_are_left_alone(with_gpu, monkeypatch, name):
    monkeypatch.setenv(name, "max_split_size_mb:512")
    devices.find_device()
    assert with_gpu == []


@pytest.mark.parametrize(
    ("own", "expected"), [({}, "0"), ({"VLLM_USE_FLASHINFER_SAMPLER": "1"}, "1")]
)
def test_vllm_compiles_no_sampler_unless_the_user_asks(monkeypatch, own, expected):
    monkeypatch.setattr(os, "environ", dict(own))
    set_environment()
    assert os.environ["VLLM_USE_FLASHINFER_SAMPLER"] == expected
