"""Whose failure it is, on states alone."""

import pytest

from rollq.workers.plan import claiming
from rollq.workers.plan.failures import failing
from rollq.workers.plan.failures.failing import Failure
from rollq.workers.plan.failures.voting import Able
from rollq.workers.plan.units import Unit
from tests.workers.plan.states import commit, run_up_to, started

GENERATE = Unit("generate", 1)
UPDATE = Unit("update", 1)


def fail(state, worker, able, unit=GENERATE, **fields):
    assert claiming.claim(state, 0, unit, worker, "fence")
    failure = Failure(worker, "no luck", **fields)
    failing.give_up(state, 0, unit, "fence", failure, [Able(name) for name in able])


@pytest.mark.parametrize("consequence", ["retry", "fail", "pause"])
@pytest.mark.parametrize("is_proven", [False, True])
def test_a_failure_costs_the_job_nothing_while_an_able_worker_has_not_tried(consequence, is_proven):
    state = started(unit={"attempts": 1})
    for _ in range(10):
        fail(state, "sick", ["sick", "well"], consequence=consequence, is_proven=is_proven)
    assert (state.state, state.units[GENERATE].strikes) == ("running", 0)
    assert claiming.claim(state, 0, GENERATE, "well", "fence")
    assert commit(state, 0, GENERATE, "fence")
    assert state.votes == []


def test_once_all_have_tried_each_failure_counts_and_the_error_names_them():
    state = started(unit={"attempts": 3})
    for worker in "abcde":
        fail(state, worker, "abcde")
    fail(state, "a", "abcde")
    assert (state.state, state.units[GENERATE].strikes) == ("running", 2)
    fail(state, "b", "abcde")
    cause = "no luck (on b, a, e and 2 more)"
    assert state.error == f"Step 1 stopped in generate after 7 attempts: {cause}"


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [(["x", "y"], "failed"), (["x", "x", "x"], "running"), ([None, None, None], "running")],
)
def test_a_large_pool_is_not_asked_once_the_unit_fails_on_machines_where_its_like_succeed(
    hosts, expected
):
    state = started(unit={"attempts": 2})
    able = [str(number) for number in range(256)]
    for worker, host in zip(able, hosts, strict=False):
        fail(state, worker, able, consequence="fail", host=host or worker, is_proven=bool(host))
    assert state.state == expected


def test_an_updater_that_fails_gives_the_optimiser_to_one_that_has_not_tried():
    state = started()
    run_up_to(state, UPDATE)
    fail(state, "w", ["w", "spare"], UPDATE)
    assert (state.state, state.holder) == ("queued", None)


def test_a_worker_that_cannot_start_a_job_does_not_fail_it_once_another_has():
    state = started()
    failing.cannot_start(state, 0, Failure("late", "no luck", "fail"), [Able("late")])
    assert state.state == "running"


def test_the_first_gpu_that_breaks_in_a_unit_is_free_and_the_next_counts():
    state = started(unit={"attempts": 1})
    for worker, expected in [("a", "running"), ("b", "failed")]:
        assert claiming.claim(state, 0, GENERATE, worker, worker)
        failing.break_worker(state, 0, GENERATE, worker, Failure(worker, "an illegal address"))
        assert state.state == expected
    assert state.error.endswith("an illegal address (on b)")
