"""The contract of resuming, on every device: a checkpoint and a replay give the same state."""

import pytest
import torch

from rollq.pipeline.stages.update import UpdateStage
from rollq.workers.plan import control
from tests.devices import on_cpu, relative_error
from tests.drivers import undisturbed
from tests.tiny import write_job
from tests.workers.lifecycle.restarts import resumed, stopped_after

# AdamW turns the rounding of a tiny gradient into a whole step, unless its epsilon is large.
TRAIN = {"steps": 4, "learning_rate": 1e-3, "adam_epsilon": 1e-4, "rounding": "unbiased"}


@pytest.fixture
def updates(monkeypatch):
    """For each call of the update stage: its step, and what it left, by kind of tensor."""
    calls = []
    call = UpdateStage.__call__

    def spy(stage, rollouts, *rest):
        parameters = list(stage.parameters().values())
        before = list(map(on_cpu, parameters))
        result = call(stage, rollouts, *rest)
        left = {"before": before, "weights": list(map(on_cpu, parameters))}
        for kind in ("exp_avg", "exp_avg_sq", "step"):
            left[kind] = [on_cpu(stage.optimiser.state_of(weight)[kind]) for weight in parameters]
        calls.append((rollouts["step"][0].as_py(), left))
        return result

    monkeypatch.setattr(UpdateStage, "__call__", spy)
    return calls


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("stop", "expected"),
    [(1, [1, 1, 2, 3, 4]), (3, [1, 2, 3, 3, 4])],
    ids=["from the start", "from a checkpoint"],
)
def test_a_replayed_step_leaves_the_weights_and_optimiser_that_it_left_before(
    tmp_path, model, updates, device, lora, stop, expected
):
    job = write_job(tmp_path, model, train=TRAIN, lora=lora, checkpoint={"every": 2})
    dtype = f"model.dtype={device.dtype_name}"
    finished = resumed(*stopped_after(stop, [control.end, "failed"], job, dtype))
    assert [step for step, _ in updates] == expected
    first, replayed = (left for step, left in updates if step == stop)
    torch.testing.assert_close(replayed["step"], first["step"])
    if stop == 1:
        torch.testing.assert_close(replayed["before"], first["before"], atol=0, rtol=0)

    def movement(left):
        return [now - was for now, was in zip(left["weights"], first["before"], strict=True)]

    # A GPU adds up a gradient in no fixed order, so only a CPU repeats it to the last bit.
    tolerance = 0 if device.type == "cpu" else device.within(1e-3, 0.03)
    assert relative_error(movement(replayed), movement(first)) <= tolerance
    for kind in ("exp_avg", "exp_avg_sq"):
        assert relative_error(replayed[kind], first[kind]) <= tolerance
    if device.type == "cpu":
        whole = undisturbed(job, dtype)
        assert (finished.rollouts(), finished.checksum) == (whole.rollouts(), whole.checksum)
