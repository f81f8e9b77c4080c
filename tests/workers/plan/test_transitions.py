"""The planner and the ledger's rules, on states alone."""

import itertools

import pytest

from rollq.schemas.report import Report
from rollq.workers.plan import claiming, control
from rollq.workers.plan.failures import failing
from rollq.workers.plan.leases import DEFAULT_LEASE_SECONDS
from rollq.workers.plan.planner import ready_units, sampling_version
from rollq.workers.plan.state import Runtime
from rollq.workers.plan.units import Unit
from tests.workers.plan.states import RUNTIME, commit, run_up_to, started, waiting_units

GENERATE = Unit("generate", 1)
UPDATE = Unit("update", 1)
VERSION = Unit("update", 1, kind="version")
LATER = DEFAULT_LEASE_SECONDS + 1


def test_staleness_lets_sampling_run_ahead_by_that_many_steps():
    state = started(steps=5, staleness=1)
    assert ready_units(state) == [GENERATE, Unit("generate", 2)]
    assert [sampling_version(state, step) for step in (1, 2, 3, 4)] == [0, 0, 1, 2]


def test_a_batch_is_scored_and_recomputed_while_another_is_still_being_sampled():
    state = started(batches=2)
    slow = Unit("generate", 1, 1)
    claiming.claim(state, 0, slow, "other", "slow")
    run_up_to(state, slow)
    assert (list(state.units)[-1], ready_units(state)) == (Unit("logprob", 1), [slow])


def test_only_the_holder_may_sample_a_version_that_is_still_being_published():
    state = started(steps=5)
    second = Unit("generate", 2)
    run_up_to(state, VERSION)
    assert ready_units(state) == [VERSION, second]
    assert not claiming.claim(state, 0, second, "other", "x")
    assert claiming.claim(state, 0, second, "w", "x")
    assert control.take_optimiser(state, LATER, "other", RUNTIME)
    assert ready_units(state) == [VERSION]


def test_a_version_is_still_accepted_once_its_job_is_cancelled():
    state = started(steps=5)
    run_up_to(state, VERSION)
    claiming.claim(state, 0, VERSION, "w", "v")
    control.end(state, 0, "cancelled")
    assert state.published_step == 0
    assert commit(state, 0, VERSION, "v")
    assert state.published_step == 1


def test_an_engine_takes_further_units_of_its_version_that_no_idle_worker_took():
    state = started(steps=5, batches=2, staleness=1)
    claiming.claim(state, 0, GENERATE, "w", "first")
    assert claiming.find_alike(state, 0.1, GENERATE, "w") is None
    places = []
    while unit := claiming.find_alike(state, 1, GENERATE, "w"):
        assert claiming.claim(state, 1, unit, "w", unit.key)
        places.append((unit.step, unit.batch))
    assert places == [(1, 1), (2, 0), (2, 1)]


def test_a_leased_unit_cannot_be_claimed_until_its_renewals_stop():
    state = started()
    assert claiming.claim(state, 0, GENERATE, "a", "first")
    claiming.renew(state, LATER - 2, GENERATE, "first")
    assert not claiming.claim(state, LATER, GENERATE, "b", "second")
    assert claiming.claim(state, 2 * LATER, GENERATE, "b", "second")
    assert not commit(state, 2 * LATER, GENERATE, "first")
    assert commit(state, 2 * LATER, GENERATE, "second")


def test_only_the_holder_of_the_optimiser_may_update():
    state = started()
    run_up_to(state, UPDATE)
    assert not control.take_optimiser(state, 1, "other", RUNTIME)
    assert not claiming.claim(state, 1, UPDATE, "other", "x")
    other_runtime = Runtime(dtype="bfloat16", engine="transformers")
    assert control.take_optimiser(state, LATER, "other", other_runtime)
    assert not control.keep_optimiser(state, LATER, "w")
    assert claiming.claim(state, LATER, UPDATE, "other", "x")
    assert state.runtime == RUNTIME


def test_a_unit_that_keeps_killing_its_worker_fails_the_job():
    state = started()
    claims = [claiming.claim(state, n * LATER, GENERATE, "w", f"t{n}") for n in range(6)]
    assert (claims, state.state) == ([True] * 5 + [False], "failed")
    assert "generate after 5 attempts: its worker died" in state.error


def test_costs_are_merged_over_a_steps_units():
    state = started(batches=2)
    for batch, (wait, seconds, memory) in enumerate([(1, 1.0, 30), (4, 5.0, 20)]):
        unit = Unit("generate", 1, batch)
        report = Report(seconds=seconds, peak_memory_mb=memory, oom_splits=1)
        claiming.claim(state, wait, unit, "w", "raises")
        failing.give_up(state, wait, unit, "raises", failing.Failure("w", "boom"))
        claiming.claim(state, wait, unit, "w", unit.key)
        commit(state, 0, unit, unit.key, report)
    run_up_to(state, UPDATE)
    claiming.claim(state, 0, UPDATE, "w", "u")
    commit(state, 9, UPDATE, "u")
    expected = {"seconds": 6, "wait_seconds": 4, "tokens_per_second": 20, "peak_memory_mb": 30}
    expected |= {"retries": 2, "oom_splits": 2}
    assert {name: state.records[1].metrics[f"generate/{name}"] for name in expected} == expected
    assert state.records[1].metrics["step/seconds"] == 9


def test_an_outage_or_a_hand_back_is_no_attempt():
    state = started()
    for outage in (None, "the store is away"):
        assert claiming.claim(state, 0, GENERATE, "w", "first")
        claiming.hand_back(state, 0, GENERATE, "first", outage)
    assert claiming.claim(state, 0, GENERATE, "other", "x")
    assert (state.units[GENERATE].retries, state.outage) == (0, "w: the store is away")


def test_a_silent_workers_unit_is_offered_to_others_and_is_its_own_until_one_takes_it():
    state = started()
    claiming.claim(state, 0, GENERATE, "w", "x")
    claiming.notice_lapses(state, LATER - 2)
    assert (waiting_units(state), state.holder.has_lapsed) == ([], False)
    claiming.notice_lapses(state, LATER)
    assert (waiting_units(state), state.holder.has_lapsed) == ([GENERATE], True)
    assert claiming.renew(state, LATER, GENERATE, "x")
    assert not claiming.claim(state, LATER, GENERATE, "other", "y")
    assert waiting_units(state) == []


def test_a_pause_lets_the_update_finish_and_then_only_checkpoints():
    state = started(steps=5, staleness=1)
    checkpoint = Unit("update", 1, kind="checkpoint")
    run_up_to(state, UPDATE)
    claiming.claim(state, 0, UPDATE, "w", "u")
    control.pause(state, 0)
    assert (ready_units(state), state.holder.worker) == ([], "w")
    assert commit(state, 0, UPDATE, "u")
    assert ready_units(state) == [VERSION]
    run_up_to(state, checkpoint)
    assert ready_units(state) == [checkpoint]
    claiming.claim(state, 0, checkpoint, "w", "c")
    commit(state, 0, checkpoint, "c")
    assert (state.state, state.holder, list(state.checkpoints)) == ("paused", None, [1])


@pytest.mark.parametrize("scored", list(itertools.permutations(range(3))), ids=str)
def test_only_the_holder_runs_fused_units_and_in_order_whichever_batch_is_scored_first(scored):
    state = started(batches=3, plan="fused")
    added = []
    for count, batch in enumerate(scored, start=1):
        for unit in (Unit("generate", 1, batch), Unit("reward", 1, batch)):
            assert claiming.claim(state, 0, unit, "sampler", unit.key)
            assert commit(state, 0, unit, unit.key)
        while fused := [unit for unit in ready_units(state) if unit.stage == "logprob"]:
            (unit,) = fused
            assert not claiming.claim(state, 0, unit, "sampler", "refused")
            assert claiming.claim(state, 0, unit, "w", unit.key)
            assert commit(state, 0, unit, unit.key)
            added.append(unit.batch)
        # Each is added as soon as all before it are scored.
        assert added == list(itertools.takewhile(scored[:count].__contains__, range(3)))
    assert ready_units(state) == [Unit("update", 1)]
