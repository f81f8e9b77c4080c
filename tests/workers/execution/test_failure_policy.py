"""Whole pools with sick workers and broken jobs, on a made-up clock."""

import errno
import functools
from pathlib import Path

import pytest

from rollq.pipeline.system import user_code
from rollq.schemas.errors import RewardFailing, RollqError, ServiceAway
from rollq.schemas.job import STAGES
from rollq.schemas.report import Report, RewardFailures
from rollq.workers.faults import StoreRefuses
from rollq.workers.plan import control
from tests.workers.execution.virtual_pool import ENDLESS, VirtualPool
from tests.workers.plan.states import RUNTIME

POLICY = ["generate", "logprob", "update"]
READ_ONLY = OSError(errno.EROFS, "Read-only file system")
UNSCORED = Report(
    reward_rollouts={"r": 8}, reward_failures={"r": RewardFailures(count=8, first_cause="KeyError")}
)


@pytest.fixture
def make_pool(monkeypatch):
    return functools.partial(VirtualPool, monkeypatch)


@pytest.fixture(autouse=True)
def loaded_job_code(monkeypatch):
    monkeypatch.setattr(user_code, "_code_folders", [Path("/inputs/algorithm")])


def raise_in_job_code(error):
    exec(compile("raise error", "/inputs/algorithm/loss.py", "exec"), {"error": error})


def broken_loss(worker, job_id, unit):
    if (job_id, unit.stage) == ("broken", "update"):
        raise_in_job_code(ValueError("no luck"))


@pytest.mark.parametrize(
    "error", [READ_ONLY, RuntimeError("boom"), RollqError("no module"), StoreRefuses("forbidden")]
)
@pytest.mark.parametrize("plan", ["separate", "fused"])
def test_a_sick_updater_stops_no_job_while_the_healthy_one_is_busy(make_pool, error, plan):
    def work(worker, job_id, unit):
        if worker == "sick":
            raise error

    pool = make_pool({"well": list(STAGES), "sick": ["update"]}, work)
    jobs = [
        pool.submit(name, steps, plan=plan)
        for name, steps in [("long", 100), ("next", 3), ("last", 3)]
    ]
    pool.run(2000)
    assert [job.state for job in jobs] == ["succeeded"] * 3
    assert pool.sick == ["sick"]


def test_an_error_in_a_jobs_own_code_waits_for_no_busy_updater(make_pool):
    pool = make_pool({"a": list(STAGES), "b": list(STAGES)}, broken_loss)
    long = pool.submit("long", steps=10**6)
    pool.run(1)
    broken = pool.submit("broken")
    pool.run(30)
    assert (long.state, broken.state, pool.sick) == ("running", "failed", [])


@pytest.mark.parametrize(
    "names",
    [["a"], ["a", "b"], [f"a/{n}" for n in range(10)], [str(n) for n in range(256)]],
    ids=len,
)
def test_a_broken_loss_fails_within_a_minute_in_a_pool_of_any_size(make_pool, names):
    def seconds(worker, job_id, unit):
        return 5 if unit.stage == "update" else 0

    pool = make_pool({name: list(STAGES) for name in names}, broken_loss, seconds)
    job = pool.submit("broken")
    pool.run(60)
    assert (job.state, "ValueError: no luck" in job.error, pool.sick) == ("failed", True, [])


def test_a_job_that_no_sampler_of_a_large_pool_can_load_fails_within_a_minute(make_pool):
    def work(worker, job_id, unit):
        if unit.stage == "generate":
            raise RollqError("no such architecture")

    samplers = {str(number): ["generate"] for number in range(128)}
    pool = make_pool({"rest": ["reward", "logprob", "update"], **samplers}, work, lambda *_: 3)
    job = pool.submit("j", batches=8)
    pool.run(60)
    assert (job.state, job.error.endswith("and 125 more)")) == ("failed", True)


@pytest.mark.parametrize("seed", range(3))
def test_a_worker_that_stands_aside_for_one_job_is_still_asked_about_another(make_pool, seed):
    def work(worker, job_id, unit):
        if unit.stage == "reward" and worker != f"for {job_id}":
            raise RollqError(f"no module {job_id}")

    stages = {"u": POLICY, "v": POLICY, "for a": ["reward"], "for b": ["reward"]}
    pool = make_pool(stages, work, lambda _, job_id, unit: 2 * (job_id == "b"), seed)
    jobs = [pool.submit("a", steps=20), pool.submit("b", steps=20)]
    pool.run(600)
    assert [job.state for job in jobs] == ["succeeded"] * 2


@pytest.mark.parametrize("seed", range(3))
def test_the_workers_of_one_sick_machine_do_not_confirm_each_others_scores(make_pool, seed):
    def work(worker, job_id, unit):
        return UNSCORED if worker.startswith("sick") and unit.step >= 2 else None

    def seconds(worker, job_id, unit):
        return unit.stage == "reward" and not work(worker, job_id, unit)

    scorers = {f"{host}/{number}": ["reward"] for host in ("sick", "well") for number in range(4)}
    pool = make_pool({"u": POLICY, **scorers}, work, seconds, seed)
    job = pool.submit("j", batches=16)
    while job.is_active:
        pool.run(0.1)
        assert not any(e.report and e.report.reward_failures for e in job.units.values())
    assert job.state == "succeeded"
    assert {name.partition("/")[0] for name in pool.sick} == {"sick"}


@pytest.mark.parametrize(
    ("outcome", "expected"), [(RollqError("broken"), "failed"), (UNSCORED, "succeeded")]
)
def test_no_job_waits_for_the_opinion_of_a_worker_that_is_cut_off(make_pool, outcome, expected):
    def work(worker, job_id, unit):
        if worker == "offline":
            raise ServiceAway("no route to the judge")
        if unit.key == "2.0.reward" and isinstance(outcome, Exception):
            raise outcome
        return outcome if unit.key == "2.0.reward" else None

    pool = make_pool({"u": POLICY, "online": ["reward"], "offline": ["reward"]}, work)
    job = pool.submit("j")
    pool.run(90)
    assert job.state == expected


def test_one_unlucky_attempt_does_not_second_a_sick_worker(make_pool):
    bad_luck = [MemoryError("once")]

    def work(worker, job_id, unit):
        if worker == "sick":
            raise RollqError("no module")
        if worker == "well" and bad_luck:
            raise bad_luck.pop()

    stages = {"u": POLICY, "well": ["reward"], "sick": ["reward"]}
    pool = make_pool(stages, work, lambda worker, *_: worker == "sick")
    job = pool.submit("j")
    pool.run(120)
    assert (job.state, pool.sick) == ("succeeded", ["sick"])


@pytest.mark.parametrize("scorers", [2, 10])
def test_workers_agree_once_on_a_reward_that_always_raises_and_not_for_each_batch(
    make_pool, scorers
):
    def work(worker, job_id, unit):
        if unit.stage == "update":
            raise RewardFailing("it failed on every rollout.")
        return UNSCORED if unit.stage == "reward" else None

    stages = {"u": POLICY, "v": ["generate"], "w": ["logprob"]}
    pool = make_pool(stages | {str(number): ["reward"] for number in range(scorers)}, work)
    job = pool.submit("j", batches=64)
    pool.run(30)
    assert (job.state, pool.sick) == ("paused", [])


@pytest.mark.parametrize("error", [RuntimeError("boom"), RollqError("no module")])
def test_a_fused_unit_that_fails_on_every_updater_waits_for_no_sampler(make_pool, error):
    def work(worker, job_id, unit):
        if unit.key == "2.1.logprob":
            raise error

    pool = make_pool(
        {"u": ["update"], "v": ["update"], "s": ["generate", "reward", "logprob"]}, work
    )
    job = pool.submit("j", plan="fused")
    pool.run(120)
    assert (job.state, pool.sick) == ("failed", [])
    assert job.error.startswith("Step 2 stopped in logprob")
    assert job.error.endswith(("(on u, v)", "(on v, u)"))


def test_a_holder_that_cannot_reach_a_service_in_a_fused_unit_lets_another_take_over(make_pool):
    def work(worker, job_id, unit):
        if (worker, unit.stage) == ("offline", "logprob"):
            raise ServiceAway("no route to the hub")

    pool = make_pool({"offline": ["update"], "s": ["generate", "reward"], "u": ["update"]}, work)
    job = pool.submit("j", plan="fused")
    pool.change("j", control.take_optimiser, "offline", RUNTIME, ENDLESS)
    pool.run(60)
    assert job.state == "succeeded"


def test_an_updater_that_fails_only_to_store_a_step_stays_sick_through_its_fused_units(make_pool):
    was_well = []

    def work(worker, job_id, unit):
        if (worker, unit.stage) == ("sick", "update"):
            was_well.append("sick" not in pool.sick)
            raise READ_ONLY

    pool = make_pool({"well": list(STAGES), "sick": ["update"]}, work)
    for job in ("first", "second"):
        pool.submit(job, plan="fused")
        pool.change(job, control.take_optimiser, "sick", RUNTIME, ENDLESS)
        pool.run(200)
    assert [job.state for job in pool.jobs.values()] == ["succeeded"] * 2
    assert (was_well[0], was_well[-1]) == (True, False)
