"""The probes of CUDA, kernels and vLLM: on the CPU, and on stand-ins for what CUDA does."""

import sys
from types import SimpleNamespace

import pytest
import torch

from rollq.pipeline.preflight import gpu_probes
from rollq.pipeline.preflight.gpu_findings import run_probes
from rollq.pipeline.preflight.gpu_probes import Probes
from rollq.pipeline.system.gpus import Driver, Gpu
from rollq.pipeline.system.vllm_setup import ENVIRONMENT
from tests.fused_attention import fused_attention_on_cpu

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040).\nPlease update."
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nFor debugging"
ECC = "CUDA error: uncorrectable ECC error encountered"
NO_CUBLAS = "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"
TAKEN = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"


def fail_to_start_cuda(monkeypatch, message, driver_cuda="13.0"):
    def init():
        raise RuntimeError(message)

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "sm_90"])
    monkeypatch.setattr(gpu_probes, "find_driver", lambda: Driver("550", driver_cuda))


@pytest.mark.parametrize(
    ("message", "driver_cuda", "level", "fix"),
    [
        (TOO_OLD, "12.4", "problem", "built for CUDA 13.0, and the driver runs only up to 12.4"),
        (NO_KERNEL, "13.0", "problem", "kernels only for sm_80, sm_90"),
        (ECC, "13.1", "problem", "ECC error encountered. Look for errors"),
        (TAKEN, "13.0", "warning", "another process has the GPU"),
    ],
    ids=["old driver", "no kernels", "ecc", "exclusive mode"],
)
def test_each_way_in_which_cuda_fails_has_its_fix(monkeypatch, message, driver_cuda, level, fix):
    fail_to_start_cuda(monkeypatch, message, driver_cuda)
    found, text = Probes().cuda("cuda")
    assert found == level
    assert fix in text
    assert "\n" not in text


def test_a_full_gpu_is_not_taken_for_a_broken_one(monkeypatch):
    fail_to_start_cuda(monkeypatch, "CUDA error: out of memory")
    with pytest.raises(RuntimeError, match="out of memory"):
        Probes().cuda("cuda")


def test_cublas_failing_to_start_is_a_problem_only_if_it_had_room(monkeypatch):
    fail_to_start_cuda(monkeypatch, NO_CUBLAS)
    gpus = [Gpu("0", memory_mb=70_000, total_bytes=80 * 2**30), Gpu("MIG-aaa")]
    monkeypatch.setattr(gpu_probes, "visible_gpus", lambda: gpus)
    assert Probes().cuda("cuda")[0] == "problem"
    gpus.append(Gpu("1", memory_mb=81_800, total_bytes=80 * 2**30))
    with pytest.raises(MemoryError):
        Probes().cuda("cuda")


@pytest.mark.parametrize(
    ("major", "level", "text"),
    [(9, "ok", "2 x Card (80 GiB, sm_90), in bfloat16"), (7, "warning", "only in float32")],
)
def test_every_card_is_tried_and_named(monkeypatch, major, level, text):
    card = SimpleNamespace(name="Card", total_memory=80 * 2**30, major=major, minor=0)
    to = torch.Tensor.to
    tried = set()

    def stay_on_cpu(tensor, target):
        if isinstance(target, torch.dtype):
            return to(tensor, target)
        tried.add(str(target))
        return tensor

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.Tensor, "to", stay_on_cpu)
    found = Probes().cuda("cuda")
    assert (found[0], tried) == (level, {"cuda:0", "cuda:1"})
    assert text in found[1]


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_a_wrong_product_is_a_problem(monkeypatch, factor):
    def wrong_in_bfloat16(left, right):
        return left.matmul(right) * (factor if left.dtype == torch.bfloat16 else 1)

    assert Probes().cuda("cpu")[0] == "ok"
    monkeypatch.setattr(torch.Tensor, "__matmul__", wrong_in_bfloat16)
    level, text = Probes().cuda("cpu")
    assert (level, "is wrong" in text) == ("problem", True)


def test_the_finding_about_kernels_is_that_of_the_self_check():
    level, text = Probes().kernels("cpu")
    assert (level, "FlashAttention needs a CUDA GPU" in text) == ("warning", True)
    with fused_attention_on_cpu():
        assert Probes().kernels("cpu")[0] == "ok"


def test_a_missing_vllm_is_a_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    level, text = Probes().vllm("cuda")
    assert (level, "not installed" in text) == ("warning", True)


@pytest.mark.parametrize(
    ("platforms", "cause"),
    [
        ("raise ImportError('_C.abi3.so: undefined symbol')", "undefined symbol"),
        ("class current_platform: device_type = 'cpu'", "no build for CUDA"),
    ],
)
def test_a_vllm_that_does_not_suit_torch_or_the_gpu_is_a_problem(
    tmp_path, monkeypatch, platforms, cause
):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").write_text("__version__ = '0.1'")
    (tmp_path / "vllm/platforms.py").write_text(platforms)
    monkeypatch.syspath_prepend(tmp_path)
    # Set first, so that they are put back afterwards.
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    for name in ("vllm", "vllm.platforms"):
        monkeypatch.setitem(sys.modules, name, None)
        monkeypatch.delitem(sys.modules, name)
    level, text = Probes().vllm("cuda")
    assert (level, text.startswith("vLLM 0.1 does not work")) == ("problem", True)
    assert cause in text


@pytest.mark.vllm
def test_real_vllm_runs_a_compiled_kernel():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    (finding,) = run_probes(["vllm"], device, 240)
    assert finding.level == "ok", finding.text
