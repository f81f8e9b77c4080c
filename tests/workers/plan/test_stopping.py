"""Stop rules and warnings, on whole jobs."""

import pytest

from rollq.workers.plan import control
from tests.drivers import drive, submit_inline, train
from tests.tiny import write_job

# The reward of step s is SCORES[s - 1], and that of its evaluation SCORES[s].
CODE = """
SCORES = [0, 5, 0, 5, 5, 5, 5]
def share_of_a(completions, trainer_state):
    return [SCORES[trainer_state.global_step] + text.count("a") / 99 for text in completions]
"""


@pytest.fixture
def job(tmp_path, model):
    return write_job(tmp_path, model, code=CODE, train={"steps": 6, "schedule": "linear"})


def test_a_rule_ends_the_job_with_an_evaluation_and_it_can_go_on_as_if_unbroken(job):
    shared = ["data.eval=train.jsonl", "train.staleness=1"]
    rule = "stop=[{metric: reward/mean, above: 1, in_a_row: 2}]"
    ledger, store, job_id = submit_inline(job, *shared, rule)
    state = drive(ledger, store, job_id).state
    assert (state.step, state.evaluated_step, list(state.checkpoints)) == (5, 5, [5])
    assert state.stopped == "At step 5, reward/mean was above 1 2 times in a row."
    ledger.change(job_id, control.resume, 6)
    assert drive(ledger, store, job_id).checksum == train(job, *shared).checksum


def test_a_rule_on_an_evaluation_can_pause_the_job(job):
    rule = "stop=[{metric: eval/reward_mean, below: 1, action: pause}]"
    state = train(job, "data.eval_split=2", "eval.every=1", rule, expect="paused").state
    assert (state.step, list(state.checkpoints)) == (2, [2])
    assert state.error.startswith("At step 2, eval/reward_mean was below 1.")


def test_a_job_warns_of_its_symptoms_unless_they_are_muted(tmp_path, model):
    code = "def share_of_a(completions): return [1] * len(completions)"
    job = write_job(tmp_path, model, code=code, generate={"max_new_tokens": 2})
    warnings = train(job).state.warnings
    assert set(warnings) == {"equal_rewards", "truncated"}
    assert warnings["equal_rewards"].startswith("By step 3, all rewards of each group were equal")
    assert set(train(job, "mute=[truncated]").state.warnings) == {"equal_rewards"}
