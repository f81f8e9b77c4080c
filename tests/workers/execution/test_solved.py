"""A mix whose solved prompts rest, through kills, a resume and a branch."""

import json
import signal

import pytest

from tests.drivers import drive, train
from tests.tiny import PROMPTS, write_job
from tests.workers.lifecycle.restarts import branch

# The empty pattern is in every response.
REWARDS = [
    {"type": "regex", "pattern": "^", "name": "always", "when": {"is_easy": True}},
    {"type": "regex", "pattern": "a.*a.*a", "name": "seldom"},
]
WEIGHTS = {"one": 3.5, "two": 1.2, "three": 0.3}
PROMPTS_PER_STEP = 5


def resting_mix(folder, model, **train):
    sources = [{"path": f"{name}.jsonl", "weight": weight} for name, weight in WEIGHTS.items()]
    job = write_job(
        folder,
        model,
        rewards=REWARDS,
        data={"train": sources, "skip_solved": 0.9, "rest_epochs": 2},
        generate={"prompts_per_batch": 3, "max_new_tokens": 4},
        train={"prompts_per_step": PROMPTS_PER_STEP, "learning_rate": 1e-4} | train,
    )
    rows = [{"prompt": text, "is_easy": n % 2 == 0} for n, text in enumerate(PROMPTS * 2)]
    for name in WEIGHTS:
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return job


def rows_by_step(run):
    steps = {}
    for rollout in run.rollouts():
        if rollout["rollout"] == 0:
            steps.setdefault(rollout["step"], []).append(rollout["row"])
    return steps


@pytest.mark.faults
def test_200_steps_are_the_same_after_kills_and_a_resume(empty_pool, tmp_path, model):
    pool = empty_pool
    job = resting_mix(tmp_path, model, steps=200, staleness=1)
    job_id = pool.client.submit(job, ["checkpoint.every=25"])
    pool.start("generate,logprob,update")
    others = pool.start("generate,reward")
    pool.reach(job_id, 30)
    pool.holder(job_id).send_signal(signal.SIGKILL)
    pool.start("generate,logprob,update")
    pool.reach(job_id, 70)
    others.send_signal(signal.SIGKILL)
    pool.start("generate,reward")
    pool.reach(job_id, 110)
    pool.client.cancel(job_id)
    pool.finish(job_id)
    pool.client.resume(job_id)
    disturbed, inline = pool.finish(job_id, seconds=400), train(job)

    assert rows_by_step(disturbed) == rows_by_step(inline)
    assert disturbed.checksum == inline.checksum
    rested = disturbed.metric("generate/rested_fraction")
    assert rested == inline.metric("generate/rested_fraction")
    assert max(rested) > 0.3
    for name, weight in WEIGHTS.items():
        share = PROMPTS_PER_STEP * weight / sum(WEIGHTS.values())
        counts = disturbed.metric(f"source_{name}/prompts")
        assert max(abs(count - share) for count in counts) < 1
        assert sum(counts) == pytest.approx(200 * share, abs=2)


def test_solved_prompts_are_sampled_less_often_and_a_branch_goes_on_with_that(tmp_path, model):
    job = resting_mix(tmp_path, model, steps=24)
    resting = train(job, "checkpoint.keep_every=12")
    plain = train(job, "data.skip_solved=null")

    def easy_share(run):
        later = [row for step, rows in rows_by_step(run).items() if step > 8 for row in rows]
        return sum(row % 2 == 0 for row in later) / len(later)

    assert easy_share(plain) == pytest.approx(0.5, abs=0.1)
    assert 0 < easy_share(resting) < 0.35
    second_half = {step: rows for step, rows in rows_by_step(resting).items() if step > 12}
    for new_file in (None, job):
        child = drive(*branch(resting, tmp_path, 12, job=new_file))
        assert rows_by_step(child) == second_half

    reweighted = drive(*branch(resting, tmp_path, 12, "data.train.2.weight=1e6", "train.steps=13"))
    assert reweighted.metric("source_three/prompts") == [PROMPTS_PER_STEP]
    # With other rows, the parent's rates would be those of the wrong prompts.
    (tmp_path / "one.jsonl").write_text('{"prompt": "h", "is_easy": false}')
    other_rows = branch(resting, tmp_path, 12, job=job)
    assert other_rows.state.records[12].pass_rates is None
