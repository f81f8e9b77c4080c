"""Who has the GPU, and what a process does to change that or its sampler's version."""

import contextlib

import pytest
import torch

from rollq.pipeline.engines import vllm_model
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models import devices
from rollq.pipeline.models.full_weights import FullWeights
from rollq.pipeline.models.host_memory import may_pin
from rollq.pipeline.models.weights.loading import load_start, load_version
from rollq.pipeline.models.weights.saving import save_weights
from rollq.pipeline.stages.job_stages import JobStages
from rollq.pipeline.stages.turns import Turns
from rollq.pipeline.system.gpus import BYTES_PER_MIB, Gpu
from rollq.pipeline.versions import START, Version
from rollq.schemas.job_file import load_job
from tests.shapes import GB, LONG, inputs_of
from tests.tiny import make_model, write_job

SHORT = ["generate.max_new_tokens=64", "train.micro_batch_tokens=2048"]


def turns_on_a_gpu(folder, monkeypatch, *overrides):
    """Returns the turns of Qwen3-1.7B on 80 GB, and the list of the moves that they ask for."""
    monkeypatch.setattr(devices, "gpu_bytes", lambda device: 80 * GB)
    monkeypatch.setattr(devices, "find_device", lambda: torch.device("cuda"))
    settings = ["model.dtype=bfloat16", "generate.engine=vllm", *overrides]
    moves = []
    inputs = inputs_of(folder, "Qwen3-1.7B", *settings)
    return Turns(inputs, lambda: moves.append("sleep"), lambda to: moves.append(to.type)), moves


@pytest.mark.parametrize(
    ("overrides", "trains", "expected"),
    [
        (SHORT, True, ["cuda"]),
        ([LONG], False, ["cuda"]),
        ([LONG], True, ["sleep", "cuda", "cpu", "sleep", "cuda"]),
        (
            [*SHORT, "generate.gpu_memory_utilization=0.9"],
            True,
            ["sleep", "cuda", "cpu", "sleep", "cuda"],
        ),
    ],
)
def test_nothing_moves_while_both_sides_fit(tmp_path, monkeypatch, overrides, trains, expected):
    turns, moves = turns_on_a_gpu(tmp_path, monkeypatch, *overrides)
    for side in ("vllm", "models", "models", "vllm", "models"):
        turns.take(side, trains=trains)
    assert moves == expected


def test_after_memory_ran_out_they_take_turns_and_another_job_gets_it_all(tmp_path, monkeypatch):
    turns, moves = turns_on_a_gpu(tmp_path, monkeypatch, *SHORT)
    for side in ("vllm", "models"):
        turns.take(side, trains=True)
    turns.leave()
    assert moves == ["cuda", "cpu", "sleep"]
    for side in ("vllm", "models"):
        turns.take(side, trains=True)
    assert (turns.make_room(), turns.make_room()) == (True, False)
    turns.take("vllm", trains=True)
    assert moves[3:] == ["cuda", "sleep", "cpu"]


def test_vllm_asks_for_no_more_than_other_jobs_have_left_free(tmp_path, monkeypatch):
    def share(used_gb, *overrides):
        turns, _ = turns_on_a_gpu(tmp_path, monkeypatch, LONG, *overrides)
        gpu = Gpu("0", memory_mb=used_gb * GB / BYTES_PER_MIB, total_bytes=80 * GB)
        monkeypatch.setattr(vllm_model, "visible_gpus", lambda: [gpu])
        return vllm_model.gpu_share(turns._inputs), turns.needs.vllm_share()

    alone, planned = share(1)
    assert alone == planned > 0.7
    assert share(30)[0] * 80 == pytest.approx(48.5)
    assert share(30, "generate.gpu_memory_utilization=0.8")[0] == 0.8


def inputs_on(folder, device):
    model = make_model(folder / "model")
    return Inputs(load_job(write_job(folder, model), [f"model.dtype={device.dtype_name}"]), folder)


def test_a_sampler_loads_each_version_into_its_own_tensors(tmp_path, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device.type == "cuda")
    inputs = inputs_on(tmp_path, device)
    changed = load_start(inputs).model
    with torch.no_grad():
        for weight in changed.parameters():
            weight.mul_(1.5)
    save_weights(changed, device.dtype, tmp_path / "version")
    version = Version(1, "one", lambda: contextlib.nullcontext(tmp_path / "version"))
    models = FullWeights(inputs)
    places = [weight.data_ptr() for weight in models.policy(START).model.parameters()]
    for wanted, fresh in [
        (version, load_version(inputs, tmp_path / "version")),
        (START, load_start(inputs)),
    ]:
        model = models.policy(wanted).model
        assert [weight.data_ptr() for weight in model.parameters()] == places
        torch.testing.assert_close(model.state_dict(), fresh.model.state_dict(), atol=0, rtol=0)


def test_weights_and_adamws_state_come_back_from_the_host_as_they_were(
    tmp_path, device, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device.type == "cuda")
    with JobStages(inputs_on(tmp_path, device)) as stages:
        stage = stages.training()
        weights = list(stage.parameters().values())
        sum(weight.square().sum() for weight in weights).backward()
        stage.optimiser.step(1.0)

        def tensors():
            return [*weights, *(stage.optimiser.state_of(weight)["exp_avg"] for weight in weights)]

        before = [tensor.detach().clone() for tensor in tensors()]
        is_pinned = device.type == "cuda" and may_pin()
        stages.leave_device()
        assert {(tensor.device.type, tensor.is_pinned()) for tensor in tensors()} == {
            ("cpu", is_pinned)
        }
        stages.training()
        torch.testing.assert_close(tensors(), before, atol=0, rtol=0)
