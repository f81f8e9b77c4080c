"""Which stage limits a job, and what would help."""

from rollq.api.bottleneck import advice, limiting_stage
from rollq.schemas.job import STAGES
from rollq.workers.plan.state import JobState


def test_the_limiting_stage_is_the_one_whose_workers_are_busy_for_longest():
    state = JobState(id="j", name="j", steps=9, batches_per_step=4, staleness=0)
    metrics = {f"{stage}/seconds": 1.0 for stage in STAGES} | {"step/seconds": 8.0}
    metrics |= {"generate/seconds": 12.0, "generate/workers": 4, "reward/seconds": 7.0}
    assert advice(state, metrics) == (
        "reward: 7.0 s on one worker, in a step of 8.0 s. To go faster, add a worker that serves "
        "reward."
    )
    metrics["reward/workers"] = 4
    assert limiting_stage(state, metrics) == "generate"
    assert "lower generate.prompts_per_batch" in advice(state, metrics)
    assert "train.staleness=1" in advice(state, metrics)
    assert (limiting_stage(state, {}), advice(state, {})) == (None, None)


def test_the_holder_of_a_fused_job_is_busy_with_logprob_too():
    state = JobState(id="j", name="j", steps=9, batches_per_step=1, staleness=0, plan="fused")
    seconds = {"generate": 5.0, "reward": 1.0, "logprob": 4.0, "update": 2.0, "step": 12.0}
    assert advice(state, {f"{name}/seconds": value for name, value in seconds.items()}) == (
        "logprob and update: 6.0 s on one worker, in a step of 12.0 s. To go faster, give its "
        "worker more --ranks, or let separate workers overlap with more batches a step."
    )
