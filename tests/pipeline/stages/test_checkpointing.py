"""Activation checkpointing: what turns it on, and that the gradient stays as it is."""

from collections import Counter

import pytest
import torch

from rollq.pipeline.models.layers import layers_of
from rollq.pipeline.stages import checkpointing
from rollq.schemas.errors import RollqError
from tests.devices import Device, relative_error
from tests.pipeline.bench import Bench
from tests.tiny import make_model

CUDA = Device("cuda", "bfloat16")


def bench_of(folder, model, device, length=20, **settings):
    bench = Bench(folder, model, device, train=settings)
    for reward in (0, 1, 3):
        bench.add(reward, length)
    return bench


def run_and_count_kept(bench, limit=None):
    """Runs a step, in which a pass that keeps more than `limit` numbers runs out of memory."""
    kept_by_pass = []
    score = bench.policy.score

    def keep(tensor):
        kept_by_pass[-1] += tensor.numel()
        if limit and kept_by_pass[-1] > limit:
            raise torch.OutOfMemoryError
        return tensor

    def counted_score(*arguments, **options):
        kept_by_pass.append(0)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            return score(*arguments, **options)

    bench.policy.score = counted_score
    bench.run()
    return max(kept_by_pass)


def assert_same_gradient(first, second):
    # A GPU adds up some gradients in no fixed order.
    allowed = 0 if first.device.type == "cpu" else first.device.within(1e-5, 1e-2)
    names = list(second.gradient)
    gradients = [[bench.gradient[name] for name in names] for bench in (first, second)]
    assert relative_error(*gradients) <= allowed


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "opt"])
def test_it_keeps_less_and_gives_the_same_gradient(tmp_path, device, model_type):
    model = make_model(tmp_path / "model", model_type)
    off = bench_of(tmp_path, model, device, activation_checkpointing=False)
    on = bench_of(tmp_path, model, device, activation_checkpointing=True)
    runs = Counter()
    for bench in (on, off):
        layer = layers_of(bench.policy.model)[0]
        linear = next(module for module in layer.modules() if hasattr(module, "weight"))
        linear.register_forward_pre_hook(lambda *_, bench=bench: runs.update([bench]))
    kept_on, kept_off = map(run_and_count_kept, (on, off))
    assert runs[on] == 2 * runs[off] > 0
    # In bfloat16 the plain path has hooks of its own, which hide from these what it keeps.
    if not (device.is_reduced and model_type == "opt"):
        assert kept_on < kept_off / 4
    assert on.report.warnings == {}
    assert_same_gradient(on, off)


@pytest.mark.parametrize("micro_batch_tokens", [1, 1000])
def test_the_first_failure_turns_it_on_before_any_halving(
    tmp_path, model, device, micro_batch_tokens
):
    roomy, tight = (
        bench_of(tmp_path, model, device, micro_batch_tokens=micro_batch_tokens) for _ in range(2)
    )
    run_and_count_kept(tight, limit=run_and_count_kept(roomy) / 2)
    assert (roomy.stage.passes.checkpointing.is_on, roomy.report.warnings) == (False, {})
    assert (tight.stage.passes.checkpointing.is_on, tight.report.oom_splits) == (True, 0)
    assert "ran out of memory" in tight.report.warnings["activation_checkpointing"]
    assert_same_gradient(tight, roomy)


def test_false_is_obeyed_by_halving_and_is_named_in_the_error(tmp_path, model, device):
    roomy, tight, hopeless = (
        bench_of(tmp_path, model, device, activation_checkpointing=False) for _ in range(3)
    )
    run_and_count_kept(tight, limit=run_and_count_kept(roomy) - 1)
    assert (tight.stage.passes.checkpointing.is_on, tight.report.oom_splits) == (False, 1)
    gradients = [[bench.gradient[name] for name in roomy.gradient] for bench in (tight, roomy)]
    assert relative_error(*gradients) < device.within(1e-5, 3e-2)
    with pytest.raises(RollqError, match=r"train\.activation_checkpointing is false"):
        run_and_count_kept(hopeless, limit=1)


def test_the_estimate_turns_it_on_at_the_step_whose_rollouts_are_long(tmp_path, model, monkeypatch):
    # Room for 0.7 MB of tensors.
    monkeypatch.setattr(checkpointing, "usable_bytes", lambda device_bytes: 700_000)
    bench = bench_of(tmp_path, model, Device("cpu", "float32"), length=2)
    bench.run()
    assert not bench.stage.passes.checkpointing.is_on
    bench.add(2, length=100)
    bench.run()
    assert bench.stage.passes.checkpointing.is_on
    assert "estimated not to fit" in bench.report.warnings["activation_checkpointing"]


def test_no_room_for_adamw_is_an_error_with_advice(tmp_path, model, monkeypatch):
    bench = bench_of(tmp_path, model, Device("cpu", "float32"))
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: torch.empty(2**58))
    with pytest.raises(RollqError, match=r"the gradients and AdamW's state\. Use lora"):
        bench.run()


@pytest.mark.contract
@pytest.mark.gpu
def test_a_gpu_that_really_runs_out_of_memory_gives_the_same_gradient(tmp_path):
    shape = {"num_hidden_layers": 24, "intermediate_size": 4096, "initializer_range": 0.02}
    model = make_model(tmp_path / "model", max_position_embeddings=1024, **shape)
    roomy, tight = (bench_of(tmp_path, model, CUDA, length=1000) for _ in range(2))
    torch.cuda.reset_peak_memory_stats()
    roomy.run()
    # About 2 GB, of which checkpointing keeps a tenth.
    activations = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + activations / 2
    fraction_before = torch.cuda.get_per_process_memory_fraction()
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        tight.run()
    finally:
        torch.cuda.set_per_process_memory_fraction(fraction_before)
    assert "ran out of memory" in tight.report.warnings["activation_checkpointing"]
    assert_same_gradient(tight, roomy)
