"""The queue and its controls, on real workers."""

import json
import os
import re
import shutil
import signal

import psutil
import pytest
import redis

from rollq import InputError
from rollq.workers.lifecycle.archive import archive
from rollq.workers.plan.units import Unit
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from tests.drivers import undisturbed
from tests.gate import close_gate, open_gate
from tests.processes.forking import forked_rollq
from tests.processes.services import all_gone, wait_until
from tests.tiny import write_job

pytestmark = pytest.mark.faults


@pytest.fixture
def pool(empty_pool):
    # A second scorer, as a job that waits at its gate keeps one busy.
    for stages in ("generate,logprob", "update", "reward", "reward"):
        empty_pool.start(stages)
    empty_pool.wait_for_workers()
    return empty_pool


@pytest.fixture
def command(pool, monkeypatch):
    for name, value in pool.environment.items():
        monkeypatch.setenv(name, value)

    def run(*arguments, status=0):
        result = forked_rollq(*arguments)
        assert result.returncode == status, result.stderr
        return result.stdout + result.stderr

    return run


def at_the_gate(pool, job, *overrides, **options):
    close_gate(job)
    job_id = pool.client.submit(job, overrides, **options)

    def is_being_scored():
        entry = pool.ledger.read(job_id).units.get(Unit("reward", 3))
        return entry and entry.lease

    wait_until(is_being_scored)
    return job_id


def log_of(pool, job_id):
    return "\n".join(line.text for line in pool.client.logs(job_id))


def test_a_higher_priority_takes_over_by_checkpoint_and_the_rest_go_by_age(
    pool, gated_job, tmp_path, model
):
    low, quick = (
        at_the_gate(pool, gated_job),
        write_job(tmp_path / "quick", model, train={"steps": 1}),
    )
    later, last = pool.client.submit(quick), pool.client.submit(quick, priority=-1)
    pool.wait_for_reason(later, "holds another job")
    urgent = pool.client.submit(quick, priority=5)
    shutil.rmtree(quick.parent)
    pool.reach(urgent, 1)
    assert pool.client.status(low).checkpoints == [2]
    assert f"{urgent} has a higher priority" in log_of(pool, low)
    open_gate(gated_job)
    finished = [pool.finish(job_id) for job_id in (urgent, low, later, last)]
    ends = [job.records[-1].ended_at for job in finished]
    assert ends == sorted(ends)
    assert finished[1].checksum == undisturbed(gated_job).checksum
    wait_until(lambda: not any(worker.loaded_jobs for worker in pool.client.workers()))


def test_pause_resume_branch_cancel_and_rm_as_commands(pool, gated_job, command):
    job_id = at_the_gate(pool, gated_job)
    assert "paused, at step 2 of 4" in command("pause", job_id)
    (listed,) = (job for job in json.loads(command("jobs", "--json")) if job["id"] == job_id)
    assert (listed["state"], listed["checkpoints"], listed["worker"]) == ("paused", [2], None)
    open_gate(gated_job)
    assert "step 5/5" in command("resume", job_id, "train.steps=5", "--wait")
    finished = pool.finish(job_id)
    assert finished.checksum == undisturbed(gated_job, "train.steps=5").checksum
    assert pool.logged_steps(finished) == [1, 2, 3, 4, 5]
    assert pool.mlflow.get_run(finished.state.tracking.run_id).info.status == "FINISHED"
    assert all(word in command("logs", job_id) for word in ("Paused", "Extended", "step 5  reward"))
    assert "give more with --steps" in command("resume", job_id, status=2)

    branch, warning = command("submit", "--from", f"{job_id}@2", "name=child").splitlines()
    assert warning.startswith("warning: train.learning_rate")
    assert "branch of" in command("status", branch, "--watch")
    assert pool.finish(branch).checksum == finished.checksum
    assert pool.logged_steps(pool.finish(branch)) == [3, 4, 5]

    pool.client.resume(job_id, steps=100000)
    assert "rollq cancel" in command("rm", job_id, status=2)
    assert "is cancelled" in command("cancel", job_id)
    run_id = pool.finish(job_id).state.tracking.run_id
    assert (run_id, pool.mlflow.get_run(run_id).info.status) == (
        finished.state.tracking.run_id,
        "KILLED",
    )
    command("rm", job_id)
    assert job_id not in command("jobs")
    assert not (pool.folder / "store/jobs" / job_id).exists()
    assert not redis.from_url(pool.redis_url).keys(f"*{job_id}*")
    assert len(json.loads(command("worker", "list", "--json"))) == 4
    assert "Every stage is served" in command("doctor")


def test_cancelling_stops_a_unit_and_its_reward_process(pool, gated_job):
    job_id = at_the_gate(pool, gated_job)
    wait_until(lambda: any(worker.unit for worker in pool.client.workers()))
    pool.client.cancel(job_id)
    wait_until(lambda: not any(w.unit or w.loaded_jobs for w in pool.client.workers()), seconds=30)
    # A worker stops listing a job just before it closes it.
    workers = [psutil.Process(pid) for pid in pool.processes]
    wait_until(lambda: not any(worker.children() for worker in workers), seconds=30)
    with pytest.raises(InputError, match="cannot be paused"):
        pool.client.pause(job_id)


def test_a_hung_unit_meets_its_deadline_and_its_worker_goes_on(pool, gated_job):
    before = {worker.id for worker in pool.client.workers()}
    close_gate(gated_job)
    job_id = pool.client.submit(gated_job, ["unit={timeout_seconds: 10, attempts: 1}"])
    error = pool.finish(job_id).state.error
    assert re.match(r"Step 3 stopped in reward after \d+ attempts: .* no progress for 10 s", error)
    # Each must have tried it, whichever of them did the steps before.
    scorers = [worker.id for worker in pool.client.workers() if "reward" in worker.stages]
    assert [scorer in error for scorer in scorers] == [True, True]
    open_gate(gated_job)
    pool.client.resume(job_id)
    finished = pool.finish(job_id)
    assert finished.checksum == undisturbed(gated_job).checksum
    assert "rollq.error" not in pool.mlflow.get_run(finished.state.tracking.run_id).data.tags
    assert {worker.id for worker in pool.client.workers()} == before


def test_a_full_redis_pauses_the_job_and_nothing_is_lost(pool, gated_job):
    job_id, raw = at_the_gate(pool, gated_job), redis.from_url(pool.redis_url)
    raw.config_set("maxmemory", 1)
    try:
        open_gate(gated_job)
        status = pool.client.wait(job_id, timeout=60)
        assert (status.state, status.step) == ("paused", 2)
        assert "Redis is full. Raise its maxmemory" in status.error
    finally:
        raw.config_set("maxmemory", 0)
    pool.client.resume(job_id)
    finished = pool.finish(job_id)
    assert finished.checksum == undisturbed(gated_job).checksum
    assert finished.metric("reward/retries") == [0] * 4


def test_after_redis_is_wiped_the_store_alone_finishes_the_job(pool, gated_job):
    job_id = at_the_gate(pool, gated_job)
    wait_until(lambda: pool.ledger.read(job_id).tracking.step == 2)
    redis.from_url(pool.redis_url).flushall()
    open_gate(gated_job)
    status = pool.client.status(job_id)
    assert (status.state, status.step, "Redis lost it" in status.error) == ("failed", 2, True)
    pool.client.resume(job_id)
    finished = pool.finish(job_id)
    assert finished.checksum == undisturbed(gated_job).checksum
    assert (finished.state.tracking.run_id, pool.logged_steps(finished)) == (
        status.mlflow_run_id,
        [1, 2, 3, 4],
    )


def test_a_redis_that_went_back_in_time_catches_up_from_the_store(pool, gated_job):
    job_id, raw = at_the_gate(pool, gated_job, "train.steps=8"), redis.from_url(pool.redis_url)
    earlier = raw.get(key := f"rollq:job:{job_id}")
    open_gate(gated_job)
    checksum = pool.finish(job_id).checksum
    raw.set(key, earlier)
    assert pool.client.status(job_id).step == 8
    state = archive(pool.ledger, JobStore(Store(str(pool.folder / "store")), job_id), job_id)
    assert (state.state, pool.finish(job_id).checksum) == ("succeeded", checksum)


def test_jobs_run_side_by_side_and_sigterm_hands_work_back_with_a_checkpoint(
    pool, gated_job, tmp_path, model
):
    pool.start("update")
    job_id = at_the_gate(pool, gated_job)
    other = pool.client.submit(write_job(tmp_path / "other", model))
    pool.reach(other, 3)
    assert pool.client.status(job_id).state == "running"

    scorer = wait_until(
        lambda: [w for w in pool.client.workers() if w.unit == f"{job_id} 3.0.reward"]
    )[0]
    children = psutil.Process(scorer.pid).children()
    leaving = [pool.holder(job_id), pool.processes[scorer.pid]]
    for process in leaving:
        process.terminate()
    assert [process.wait(60) for process in leaving] == [0, 0]
    assert children
    assert not any(child.is_running() for child in children)
    assert pool.client.status(job_id).checkpoints == [2]
    open_gate(gated_job)
    finished = pool.finish(job_id)
    assert finished.checksum == undisturbed(gated_job).checksum
    assert finished.metric("reward/retries") == [0] * 4


def test_a_worker_can_exit_when_idle_and_its_children_die_with_it(pool, gated_job):
    for worker in pool.client.workers():
        if "reward" in worker.stages:
            pool.processes[worker.pid].terminate()
            pool.processes[worker.pid].wait(60)
    doomed = pool.start("reward")
    job_id = at_the_gate(pool, gated_job)
    children = psutil.Process(doomed.pid).children()
    os.kill(doomed.pid, signal.SIGKILL)
    wait_until(lambda: children and all_gone(children), seconds=30)
    open_gate(gated_job)
    idler = pool.start("reward", "--exit-when-idle", "--idle-seconds", 1)
    assert idler.wait(120) == 0
    assert pool.client.status(job_id).state == "succeeded"
    assert "its worker died" in log_of(pool, job_id)
