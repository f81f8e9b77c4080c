"""Which plan of stages a job gets, and why."""

import pytest

from rollq.schemas.job_file import load_job
from rollq.schemas.plans import plan_of, why_separate
from tests.tiny import write_job


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ([], None),
        (["algorithm.beta=0.1"], None),
        (["algorithm=dapo"], None),
        (["algorithm=rloo"], None),
        (["algorithm=online_dpo"], None),
        (["train.recompute=separate"], "train.recompute"),
        (["train.staleness=1"], "train.staleness"),
        (["train.passes=2"], "train.passes"),
        (["train.minibatches=2"], "train.minibatches"),
        (["algorithm=ppo"], "critic"),
        (["algorithm=reinforce_pp"], "whitened"),
        (["algorithm={type: rloo, beta: 0.1}"], "KL penalty in the reward"),
        (["algorithm=rewards.py:Mine"], "of your own"),
    ],
)
def test_a_job_is_fused_unless_something_needs_the_log_probs_or_the_step_first(
    tmp_path, overrides, reason
):
    job = load_job(write_job(tmp_path, "a/model"), overrides)
    assert plan_of(job) == ("separate" if reason else "fused")
    assert reason is None or reason in why_separate(job)
