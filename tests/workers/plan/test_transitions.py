"""The planner and the ledger's rules, on states alone."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollq.schemas.report import Report
from rollq.schemas.sections.recovery import CheckpointConfig, UnitConfig
from rollq.workers.plan import control
from rollq.workers.plan import transitions as t
from rollq.workers.plan.leases import LEASE_SECONDS
from rollq.workers.plan.planner import (
    inputs_of,
    live_batches,
    ready_units,
    sampling_version,
    version_of,
)
from rollq.workers.plan.state import JobState, Manifest, Record, Runtime, StepRecord, Unit

RUNTIME = Runtime(dtype="float32", engine="transformers")
GENERATE, UPDATE = Unit("generate", 1), Unit("update", 1)
VERSION = Unit("update", 1, kind="version")
LATER = LEASE_SECONDS + 1


def started(steps=2, batches=1, staleness=0, **fields):
    # Seen in the future, so that no time in these tests counts as an outage.
    fields = {"id": "j", "name": "j", "seen_at": 1e12} | fields
    state = JobState(steps=steps, batches_per_step=batches, staleness=staleness, **fields)
    assert ready_units(state) == []
    assert control.take_optimiser(state, 0, "w", RUNTIME)
    return state


def commit(state, now, unit, fence, report=None):
    report = report or Report()
    if unit.stage != "update":
        return t.commit_batch(state, now, unit, fence, report)
    files = Manifest(folder=fence, files={})
    if unit.kind == "checkpoint":
        return t.commit_checkpoint(state, now, unit, fence, files, report)
    if unit.kind == "version":
        trained = state.records.get(unit.step)
        return bool(trained) and t.commit_version(state, now, trained, fence, files, None, report)
    if unit.kind == "eval":
        record = Record(step=unit.step, fence=fence, rollouts=files, metrics={})
        return t.commit_evaluation(state, now, record, report)
    record = StepRecord(step=unit.step, fence=fence, rollouts=files, metrics={})
    return t.commit_step(state, now, record, report, 120, ["generate"] * (unit.step % 2))


def run_up_to(state, last):
    while (unit := ready_units(state)[0]) != last:
        assert t.claim(state, 0, unit, "w", unit.key)
        assert commit(state, 0, unit, unit.key)


def test_staleness_lets_sampling_run_ahead_by_that_many_steps():
    state = started(steps=5, staleness=1)
    assert ready_units(state) == [GENERATE, Unit("generate", 2)]
    assert [sampling_version(state, step) for step in (1, 2, 3, 4)] == [0, 0, 1, 2]


def test_a_batch_is_scored_and_recomputed_while_another_is_still_being_sampled():
    state, slow = started(batches=2), Unit("generate", 1, 1)
    t.claim(state, 0, slow, "other", "slow")
    run_up_to(state, slow)
    assert (list(state.units)[-1], ready_units(state)) == ("1.0.logprob", [slow])


def test_only_the_holder_may_sample_a_version_that_is_still_being_published():
    state, second = started(steps=5), Unit("generate", 2)
    run_up_to(state, VERSION)
    assert ready_units(state) == [VERSION, second]
    assert not t.claim(state, 0, second, "other", "x")
    assert t.claim(state, 0, second, "w", "x")
    assert control.take_optimiser(state, LATER, "other", RUNTIME)
    assert ready_units(state) == [VERSION]


def test_a_version_is_still_accepted_once_its_job_is_cancelled():
    state = started(steps=5)
    run_up_to(state, VERSION)
    t.claim(state, 0, VERSION, "w", "v")
    control.end(state, 0, "cancelled")
    assert (state.published_step, commit(state, 0, VERSION, "v"), state.published_step) == (0, 1, 1)


def test_an_engine_takes_further_units_of_its_version_that_no_idle_worker_took():
    state = started(steps=5, batches=2, staleness=1)
    t.dispatch(state, 0, lambda unit, age: False)
    t.claim(state, 0, GENERATE, "w", "first")
    assert t.claim_alike(state, 0.1, GENERATE, "w", "early") is None
    taken = [t.claim_alike(state, 1, GENERATE, "w", fence) for fence in "aabcd"]
    assert [unit and unit[1:3] for unit in taken] == [(1, 1), (1, 1), (2, 0), (2, 1), None]


def test_a_leased_unit_cannot_be_claimed_until_its_renewals_stop():
    state = started()
    assert t.claim(state, 0, GENERATE, "a", "first")
    t.renew(state, LATER - 2, GENERATE, "first")
    assert not t.claim(state, LATER, GENERATE, "b", "second")
    assert t.claim(state, 2 * LATER, GENERATE, "b", "second")
    assert not commit(state, 2 * LATER, GENERATE, "first")
    assert commit(state, 2 * LATER, GENERATE, "second")


def test_only_the_holder_of_the_optimiser_may_update():
    state = started()
    run_up_to(state, UPDATE)
    assert not control.take_optimiser(state, 1, "other", RUNTIME)
    assert not t.claim(state, 1, UPDATE, "other", "x")
    assert control.take_optimiser(
        state, LATER, "other", Runtime(dtype="bfloat16", engine="transformers")
    )
    assert not control.keep_optimiser(state, LATER, "w")
    assert t.claim(state, LATER, UPDATE, "other", "x")
    assert state.runtime == RUNTIME


def test_a_unit_that_keeps_killing_its_worker_fails_the_job():
    state = started()
    claims = [t.claim(state, n * LATER, GENERATE, "w", f"t{n}") for n in range(6)]
    assert (claims, state.state) == ([True] * 5 + [False], "failed")
    assert "generate after 5 attempts: its worker died" in state.error


def test_a_unit_is_dispatched_once_and_again_only_if_its_message_is_lost():
    state = started()
    dispatched = [t.dispatch(state, now, lambda unit, age: age > 5) for now in (0, 3, 6)]
    assert dispatched == [[GENERATE], [], [GENERATE]]
    t.claim(state, 6, GENERATE, "w", "x")
    assert t.dispatch(state, 7, lambda unit, age: True) == []


def test_costs_are_merged_over_a_steps_units():
    state = started(batches=2)
    for batch, (wait, seconds, memory) in enumerate([(1, 1.0, 30), (4, 5.0, 20)]):
        unit, report = (
            Unit("generate", 1, batch),
            Report(seconds=seconds, peak_memory_mb=memory, oom_splits=1),
        )
        t.claim(state, wait, unit, "w", "raises")
        t.give_up(state, wait, unit, "raises", "boom", retry=True)
        t.claim(state, wait, unit, "w", unit.key)
        commit(state, 0, unit, unit.key, report)
    run_up_to(state, UPDATE)
    t.claim(state, 0, UPDATE, "w", "u")
    commit(state, 9, UPDATE, "u")
    expected = {"seconds": 6, "wait_seconds": 4, "tokens_per_second": 20, "peak_memory_mb": 30}
    expected |= {"retries": 2, "oom_splits": 2}
    assert {name: state.records[1].metrics[f"generate/{name}"] for name in expected} == expected
    assert state.records[1].metrics["step/seconds"] == 9


def test_an_outage_or_a_hand_back_is_no_attempt():
    state = started(seen_at=0)
    t.claim(state, 0, GENERATE, "w", "first")
    assert not t.claim(state, 1000, GENERATE, "other", "x")
    assert not control.take_optimiser(state, 1000, "other", RUNTIME)
    t.hand_back(state, 1000, GENERATE, "first")
    assert t.claim(state, 1000, GENERATE, "other", "x")
    assert state.units[GENERATE.key].retries == 0
    taken = [control.take_optimiser(state, now, "other", RUNTIME) for now in range(1001, 1011)]
    assert taken == [False] * 6 + [True] * 4


def test_a_dead_workers_unit_is_dispatched_at_once_however_long_the_queue():
    state = started()
    t.dispatch(state, 0, lambda unit, age: False)
    t.claim(state, 0, GENERATE, "w", "x")
    assert [t.dispatch(state, LATER + n, lambda unit, age: False) for n in (0, 1)] == [
        [GENERATE],
        [],
    ]


def test_a_pause_lets_the_update_finish_and_then_only_checkpoints():
    state, checkpoint = started(steps=5, staleness=1), Unit("update", 1, kind="checkpoint")
    run_up_to(state, UPDATE)
    t.claim(state, 0, UPDATE, "w", "u")
    control.pause(state, 0)
    assert (ready_units(state), state.holder.worker) == ([], "w")
    assert commit(state, 0, UPDATE, "u")
    assert ready_units(state) == [VERSION]
    run_up_to(state, checkpoint)
    assert ready_units(state) == [checkpoint]
    t.claim(state, 0, checkpoint, "w", "c")
    commit(state, 0, checkpoint, "c")
    assert (state.state, state.holder, list(state.checkpoints)) == ("paused", None, [1])


@pytest.mark.parametrize("staleness", [0, 1, 2])
@settings(max_examples=20)
@given(seed=st.integers(), batches=st.integers(1, 3), rounds=st.integers(1, 3))
def test_through_any_order_repeat_and_loss_every_step_commits_once_and_in_order(
    staleness, seed, batches, rounds
):
    fields = {"sampling_rounds": rounds, "prompts_per_step": 2, "eval_every": 3, "eval_batches": 2}
    fields |= {"unit": UnitConfig(attempts=10**6), "checkpoint": CheckpointConfig(every=2)}
    state, chance = started(4, batches, staleness, **fields), random.Random(seed)
    messages, claims, committed, now, tokens = [], [], [], 0.0, map(str, itertools.count())

    def twice(transition, *arguments):
        """As when the first reply is lost."""
        result, once = transition(state, now, *arguments), state.model_dump_json()
        assert (transition(state, now, *arguments), state.model_dump_json()) == (result, once)
        return result

    for _ in range(20_000):
        if state.has_ended:
            break
        now, worker, roll = now + chance.random(), chance.choice("vw"), chance.random()
        twice(control.take_optimiser, worker, RUNTIME)
        if chance.random() < 0.3:
            twice(control.keep_optimiser, worker)
        for unit in t.dispatch(state, now, lambda unit, age: age > 3):
            messages += [unit] * chance.choice([0, 1, 1, 2])
        if roll < 0.45 and messages:
            unit, fence = messages.pop(chance.randrange(len(messages))), next(tokens)
            if twice(t.claim, unit, worker, fence):
                claims.append((unit, fence))
                assert {state.units[s.key].output for s in inputs_of(state, unit)} <= live_batches(
                    state
                )
                assert unit.stage == "update" or version_of(state, unit) in {0, *state.records}
                if unit.stage in ("generate", "logprob") and (number := version_of(state, unit)):
                    assert state.records[number].version or state.holder.worker == worker
        elif roll < 0.9 and claims:
            unit, fence = claims.pop(chance.randrange(len(claims)))
            report = Report(informative_groups=(unit.step + unit.batch) % 2)
            if chance.random() < 0.85 and twice(commit, unit, fence, report):
                committed.append(unit)
        elif roll > 0.98:
            twice(*chance.choice([[control.pause], [control.yield_optimiser, worker, "a test"]]))
        elif roll > 0.93:
            twice(control.resume, 4)
        t.mark_archived(state, now, state.step, state.evaluated_step)

    updates = [(unit.kind, unit.step) for unit in committed if unit.stage == "update"]
    assert [step for kind, step in updates if kind == "train"] == [1, 2, 3, 4]
    assert [step for kind, step in updates if kind == "version"] == [1, 2, 3, 4]
    assert [step for kind, step in updates if kind == "eval"] == [0, 3, 4]
    assert {("checkpoint", 2), ("checkpoint", 4)} <= set(updates)
    assert (state.state, live_batches(state)) == ("succeeded", set())
    assert len(set(committed)) == len(committed)
    for step in (1, 2, 3, 4):
        enough = (n for n in (1, 2) if sum((step + b) % 2 for b in range(n * batches)) >= 2)
        sampled = [u for u in committed if (u.stage, u.step, u.kind) == ("generate", step, "train")]
        assert len(sampled) == batches * min(next(enough, 3), rounds)
