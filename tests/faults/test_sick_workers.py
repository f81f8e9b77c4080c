"""Workers that stay alive and fail, and jobs that would fail on any worker."""

import socket
import time

import pytest
import redis

from rollq.schemas.job import STAGES
from rollq.workers.plan.units import Unit
from tests.drivers import undisturbed
from tests.gate import close_gate, open_gate
from tests.processes.ailing import BROKEN_LOSS, ERRORS, STALLING, AilingPool
from tests.processes.forking import forked_rollq
from tests.processes.pool import EVERY_STAGE
from tests.processes.services import wait_until
from tests.tiny import REWARDS, write_job

pytestmark = pytest.mark.faults

SEPARATE = "train.recompute=separate"
LACKS_A_PACKAGE = """
import os
if os.environ.get("LACKS_A_PACKAGE"):
    import a_package_that_is_not_there
"""


@pytest.fixture
def pool(request, tmp_path, own_home, monkeypatch):
    with AilingPool(tmp_path, at_loading=getattr(request, "param", False)) as pool:
        for name, value in pool.environment.items():
            monkeypatch.setenv(name, value)
        yield pool


def all_but(stage):
    return ",".join(other for other in STAGES if other != stage)


def stall_a_worker(pool, stage, job, *overrides, arguments=()):
    """Submits the job, and returns its id and a worker that stalls in its first unit of a stage."""
    process = pool.start(stage, *arguments)
    pool.afflict(process, STALLING)
    pool.start(all_but(stage))
    pool.wait_for_workers()
    job_id = pool.client.submit(job, overrides)
    wait_until(lambda: (advert := pool.advert_of(process)) and advert.unit)
    return job_id, process


def is_sick(pool, process):
    advert = pool.advert_of(process)
    return advert and advert.sick


@pytest.mark.parametrize(
    ("stage", "ailment", "pool"),
    [
        ("generate", "cuda", False),
        ("reward", "memory", False),
        ("logprob", "package", True),
        ("update", "disk", False),
    ],
    indirect=["pool"],
    ids=["generate", "reward", "logprob at loading", "update"],
)
def test_a_sick_worker_stands_aside_and_costs_the_job_nothing(pool, gated_job, stage, ailment):
    plan = [SEPARATE] if stage == "logprob" else []
    job_id, sick = stall_a_worker(pool, stage, gated_job, "unit.attempts=1", *plan)
    pool.start(stage)
    pool.wait_for_workers()
    pool.afflict(sick, ailment)
    finished = pool.finish(job_id)
    assert finished.state.state == "succeeded", finished.state.error
    assert finished.checksum == undisturbed(gated_job, *plan).checksum
    assert str(ERRORS[ailment]) in wait_until(lambda: is_sick(pool, sick))[stage]
    assert [worker.pid for worker in pool.client.workers() if worker.sick] == [sick.pid]
    name = pool.advert_of(sick).worker
    # The holder's first unit of a fused job is a logprob unit.
    failed = "logprob" if stage == "update" else stage
    assert any(f"{failed} failed on {name}" in event.text for event in finished.state.events)


def test_a_sick_worker_is_named_fails_its_health_check_and_comes_back_once_it_is_well(
    pool, tmp_path, model
):
    job = write_job(tmp_path, model, train={"steps": 1})
    health = tmp_path / "health"
    job_id, sick = stall_a_worker(pool, "generate", job, arguments=["--health-file", health])
    healthy = pool.start("generate")
    pool.wait_for_workers()
    wait_until(health.exists)
    pool.afflict(sick, "cuda")
    pool.finish(job_id)
    wait_until(lambda: is_sick(pool, sick))
    name = pool.advert_of(sick).worker
    listed = forked_rollq("worker", "list").stdout
    assert f"{name} stands aside in generate: RuntimeError: CUDA error" in listed
    doctor = forked_rollq("doctor")
    assert (doctor.returncode, f"{name} stands aside" in doctor.stdout) == (1, True)
    wait_until(lambda: time.time() - health.stat().st_mtime > 2.5)

    # With the sick one alone, a job waits.
    healthy.terminate()
    healthy.wait(60)
    job_id = pool.client.submit(job, ["unit.attempts=1"])
    wait_until(lambda: "CUDA error" in (pool.ledger.read(job_id).outage or ""))
    pool.wait_for_reason(job_id, "CUDA error")
    health.unlink()
    pool.cure(sick)
    assert pool.finish(job_id).state.state == "succeeded"
    wait_until(lambda: health.exists() and not is_sick(pool, sick))


def test_a_job_finishes_on_the_reward_worker_that_has_its_package(pool, tmp_path, model):
    job = write_job(tmp_path, model, code=LACKS_A_PACKAGE + REWARDS)
    pool.environment["LACKS_A_PACKAGE"] = "yes"
    job_id, lacking = stall_a_worker(pool, "reward", job)
    del pool.environment["LACKS_A_PACKAGE"]
    pool.start("reward")
    pool.wait_for_workers()
    pool.cure(lacking)
    assert pool.finish(job_id).state.state == "succeeded"
    assert "a_package_that_is_not_there" in wait_until(lambda: is_sick(pool, lacking))["reward"]


def test_a_broken_job_fails_with_its_cause_once_every_able_worker_has_tried(pool, tmp_path, model):
    (tmp_path / "broken.py").write_text(BROKEN_LOSS)
    for stages in (EVERY_STAGE, "update"):
        pool.start(stages)
    pool.wait_for_workers()
    job_id = pool.client.submit(write_job(tmp_path, model), ["algorithm=broken.py:Broken"])
    state = pool.finish(job_id).state
    assert (state.state, "ValueError: no luck" in state.error) == ("failed", True)
    workers = pool.client.workers()
    assert all(worker.id in state.error for worker in workers)
    assert not any(worker.sick for worker in workers)


def test_a_unit_that_hangs_is_stopped_while_its_worker_retries_mlflow(pool, tmp_path, model):
    pool.environment["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{pool.mlflow_port}"
    job = write_job(tmp_path, model, unit={"timeout_seconds": 5, "attempts": 1})
    # With no other worker, this one also logs.
    pool.afflict(pool.start(), STALLING)
    job_id = pool.client.submit(job)
    wait_until(lambda: pool.ledger.read(job_id).tracking.error)
    wait_until(lambda: pool.ledger.read(job_id).has_ended)
    assert "it made no progress for 5 s" in pool.ledger.read(job_id).error


def test_a_drained_worker_finishes_its_unit_and_hands_its_job_back(pool, gated_job):
    drained = pool.start()
    close_gate(gated_job)
    job_id = pool.client.submit(gated_job)
    wait_until(lambda: (w := pool.advert_of(drained)) and w.unit == f"{job_id} 3.0.reward")
    name = pool.advert_of(drained).worker
    assert "Did you mean" in forked_rollq("worker", "drain", name + "x").stderr
    assert forked_rollq("worker", "drain", name).stdout == f"{name} exits after its unit.\n"
    wait_until(lambda: pool.client.workers()[0].is_leaving)
    open_gate(gated_job)
    assert drained.wait(60) == 0
    assert not redis.from_url(pool.redis_url).keys(f"*{name}*")
    state = pool.ledger.read(job_id)
    assert (state.state, list(state.checkpoints)) == ("queued", [2])
    assert state.units[Unit("reward", 3)].output
    last = pool.start()
    assert pool.finish(job_id).checksum == undisturbed(gated_job).checksum
    assert "has exited" in forked_rollq("worker", "drain", socket.gethostname(), "--wait").stdout
    assert (pool.client.workers(), last.wait(60)) == ([], 0)


def test_a_worker_that_starts_before_redis_waits_and_says_for_what(pool, gated_job):
    pool.redis_server.close()
    pool.start()
    log = pool.folder / "workers.log"
    wait_until(lambda: "Redis" in log.read_text())
    pool.start_redis()
    finished = pool.finish(pool.client.submit(gated_job))
    assert finished.checksum == undisturbed(gated_job).checksum
    assert "AttributeError" not in log.read_text()


@pytest.mark.parametrize(("stage", "plan"), [("logprob", [SEPARATE]), ("update", [])], ids=str)
def test_a_batch_that_redis_loses_is_made_again(pool, gated_job, stage, plan):
    job_id, stalled = stall_a_worker(pool, stage, gated_job, *plan)
    raw = redis.from_url(pool.redis_url)
    assert raw.delete(*raw.keys("rollq:job:*:batch:*")) == 2
    pool.cure(stalled)
    finished = pool.finish(job_id)
    assert finished.checksum == undisturbed(gated_job, *plan).checksum
    assert any("Redis lost 1 of the batches of step 1" in e.text for e in finished.state.events)


def test_jobs_that_no_worker_can_run_hold_up_no_other(pool, tmp_path, model):
    job_id = pool.client.submit(write_job(tmp_path, model), ["train.steps=1"])
    state = pool.ledger.read(job_id)
    for number in range(100):
        ahead = {"id": f"unserved-{number}", "submitted_at": 1, "requires": {"reward": ["tpu"]}}
        pool.ledger.create(state.model_copy(update=ahead))
    pool.start()
    assert pool.finish(job_id).state.state == "succeeded"
    assert pool.ledger.read("unserved-0").state == "queued"
