"""Where workers go on a machine with several GPUs, and which stage limits a job."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollq.api.bottleneck import advice, limiting_stage
from rollq.local.placement import place_workers
from rollq.schemas.job import STAGES
from rollq.workers.plan.state import JobState


@pytest.mark.parametrize(
    ("count", "options", "expected"),
    [
        (1, {}, "policy:all reward:all"),
        (2, {}, "update:0 sampler-1:1 reward:1"),
        (2, {"gpus_per_sampler": 2}, "policy:all reward:all"),
        (4, {"has_reward_model": True}, "update:01 sampler-1:2 reward:3"),
        (4, {"gpus_per_sampler": 3}, "update:0 sampler-1:123 reward:3"),
        (8, {"gpus_per_sampler": 2}, "update:0123 sampler-1:45 sampler-2:67 reward:7"),
        (8, {"most_samplers": 1}, "update:0123 sampler-1:4 reward:7"),
    ],
)
def test_half_of_the_gpus_train_and_the_others_sample(count, options, expected):
    places = place_workers(list("01234567"[:count]), **options)
    assert " ".join(f"{p.name}:{''.join(p.gpus or ['all'])}" for p in places) == expected


@given(st.integers(0, 16), st.integers(1, 8), st.integers(1, 20), st.booleans())
def test_every_stage_is_served_and_no_two_policies_share_a_gpu(count, each, most, reward_model):
    places = place_workers(list(map(str, range(count))), each, most, reward_model)
    assert {stage for place in places for stage in place.stages.split(",")} == set(STAGES)
    taken = [gpu for place in places if place.name != "reward" for gpu in place.gpus or ()]
    assert len(taken) == len(set(taken))
    assert all(
        len(p.gpus) == (p.ranks if p.name == "update" else each) for p in places[:-1] if p.gpus
    )


def test_the_limiting_stage_is_the_one_whose_workers_are_busy_for_longest():
    state = JobState(id="j", name="j", steps=9, batches_per_step=4, staleness=0)
    metrics = {f"{stage}/seconds": 1.0 for stage in STAGES} | {"step/seconds": 8.0}
    metrics |= {"generate/seconds": 12.0, "generate/workers": 4, "reward/seconds": 7.0}
    assert advice(state, metrics) == (
        "reward: 7.0 s on one worker, in a step of 8.0 s. To go faster, add a worker that serves "
        "reward."
    )
    metrics["reward/workers"] = 4
    assert limiting_stage(metrics) == "generate"
    assert "lower generate.prompts_per_batch" in advice(state, metrics)
    assert "train.staleness=1" in advice(state, metrics)
    assert (limiting_stage({}), advice(state, {})) == (None, None)
