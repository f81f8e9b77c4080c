"""Whatever happens to a job, and in any order, every step commits once and the job can finish.

It runs on both ledgers, and each change there must do just what the transition does in memory.
"""

import copy
import itertools
import sys
from typing import NamedTuple

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from rollq.schemas.report import Report
from rollq.schemas.sections.recovery import CheckpointConfig, UnitConfig
from rollq.workers.plan import claiming, committing, control, restoring
from rollq.workers.plan.failures import failing
from rollq.workers.plan.failures.voting import Able
from rollq.workers.plan.leases import is_free
from rollq.workers.plan.planner import inputs_of, openings, ready_units, version_of
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Unit
from tests.workers.ledger.clocked import ClockedMemory, ClockedRedis, contents, snapshot
from tests.workers.plan.states import RUNTIME, commit, started, waiting_units

STEPS = [1, 2, 3, 4]
# Shrinking a failure would take many minutes.
PHASES = [Phase.generate]
# The two workers disagree on the length of a lease.
DEFAULT_LEASE_SECONDS = {"w": 10, "v": 3}

workers = st.sampled_from(list(DEFAULT_LEASE_SECONDS))
# Which of the units, claims or copies a rule picks, counted from the latest.
picks = st.integers(0, 5)
outages = st.sampled_from([None, "the store is away"])
faults = st.sampled_from([None, "the disk is full"])
plans = st.sampled_from([("fused", 0), ("separate", 0), ("separate", 1), ("separate", 2)])
# Stages and kinds of unit. The update is there twice, as most that is special is about it.
targets = st.sampled_from(
    [
        ("update", "train"),
        ("update", "train"),
        ("update", "version"),
        ("update", "checkpoint"),
        ("update", "eval"),
        ("reward", "train"),
        ("logprob", "train"),
    ]
)


class Claim(NamedTuple):
    unit: Unit
    worker: str
    fence: str


class Copy(NamedTuple):
    """The job's state at some time, with the commits that had been accepted by then."""

    state: JobState
    committed: list[Unit]


def informative_groups(step, batch):
    return (step + batch) % 2


def has_lost_something(state, stored):
    if state.restores != stored.restores:
        return state.restores < stored.restores
    counts = ("step", "published_step", "changes")
    return any(getattr(state, count) < getattr(stored, count) for count in counts)


def take(items, pick):
    return items.pop(-1 - pick % len(items))


class Job(RuleBasedStateMachine):
    """A job of four steps, with two workers and a ledger that all let it down."""

    state = None

    def __init__(self, clocked):
        super().__init__()
        self.clocked = clocked
        self.ledger = clocked.ledger
        clocked.reset()

    @initialize(plan_and_staleness=plans, batches=st.integers(1, 3), rounds=st.integers(1, 3))
    def submit(self, plan_and_staleness, batches, rounds):
        plan, staleness = plan_and_staleness
        state = started(
            steps=len(STEPS),
            batches=batches,
            plan=plan,
            staleness=staleness,
            sampling_rounds=rounds,
            prompts_per_step=2,
            eval_every=3,
            eval_batches=2,
            unit=UnitConfig(attempts=10**6),
            checkpoint=CheckpointConfig(every=2),
        )
        self.now = 0.0
        self.ledger.create(state)
        self.state = snapshot(self.ledger)
        self.fences = map(str, itertools.count())
        # What the workers believe they are doing, which the ledger may have taken from them.
        self.claims = []
        # The units whose results count, in order.
        self.committed = []
        # What a Redis that loses its latest writes might go back to.
        self.copies = [self.copy()]

    # The ledger.

    def change(self, transition, *args, **kwargs):
        """Applies a transition twice, as if the first reply was lost, and once more in memory."""
        expected = copy.deepcopy(self.state)
        result = transition(expected, self.now, *args, **kwargs)
        for _ in range(2):
            assert self.ledger.change("j", transition, *args, **kwargs) == result
        self.state = snapshot(self.ledger)
        assert contents(self.state) == contents(expected)
        return result

    def pass_time(self, seconds):
        self.now += seconds
        self.clocked.set_time(self.now)
        self.state = snapshot(self.ledger)

    def copy(self):
        return Copy(copy.deepcopy(self.state), list(self.committed))

    def forget_unfinished_batches(self):
        """Strikes off the batches that the job is meant to sample again."""
        last_finished = {"train": self.state.step, "eval": self.state.evaluated_step}
        self.committed = [
            unit
            for unit in self.committed
            if unit.stage == "update" or unit.step <= last_finished[unit.kind]
        ]

    # What a worker does.

    def is_valid(self, claim):
        entry = self.state.units.get(claim.unit)
        return bool(entry and entry.lease and entry.lease.fence == claim.fence)

    def claim(self, unit, worker):
        """Returns the worker's claim on the unit, or None if it is refused."""
        claim = Claim(unit, worker, next(self.fences))
        if not self.change(claiming.claim, *claim, DEFAULT_LEASE_SECONDS[worker]):
            return None
        state = self.state
        for writer in itertools.chain(*inputs_of(state, unit)):
            assert self.ledger.read_batch("j", state.units[writer].output) == writer.key.encode()
        version = version_of(state, unit)
        if state.served_as(unit.stage) == "update":
            assert state.holder.worker == worker
        if unit.stage != "update":
            assert version in {0, *state.records}
        if unit.stage in ("generate", "logprob") and version:
            assert state.records[version].version or state.holder.worker == worker
        return claim

    def commit(self, claim):
        unit = claim.unit
        was_valid = self.is_valid(claim)
        report = Report(informative_groups=informative_groups(unit.step, unit.batch))
        if was_valid and unit.stage != "update":
            self.ledger.write_batch("j", claim.fence, unit.key.encode())
        is_accepted = self.change(commit, unit, claim.fence, report)
        if is_accepted:
            self.committed.append(unit)
        # Only a version is accepted without its claim.
        assert is_accepted == was_valid or (is_accepted and unit.kind == "version")

    def work_a_round(self, worker):
        """Has a healthy worker run each unit that waits."""
        self.take_optimiser(worker)
        self.change(control.keep_optimiser, worker)
        self.change(claiming.notice_lapses)
        for unit in waiting_units(self.state):
            claim = self.claim(unit, worker)
            if claim:
                self.commit(claim)
        self.archive()

    @rule(worker=workers)
    def take_optimiser(self, worker):
        holder = self.state.holder
        is_taken = self.change(
            control.take_optimiser, worker, RUNTIME, DEFAULT_LEASE_SECONDS[worker]
        )
        if is_taken and holder and holder.worker != worker:
            assert is_free(holder, self.now)

    @rule(rounds=st.integers(1, 8))
    def work(self, rounds):
        """Gets the job on, so that the faults also meet its later steps."""
        for _ in range(rounds):
            self.work_a_round(self.state.holder.worker if self.state.holder else "w")
            self.pass_time(0.25)

    @precondition(lambda self: self.state.units)
    @rule(pick=picks, worker=workers)
    def start_any_unit(self, pick, worker):
        """Tries a unit that may well be claimed, committed or not due, as a slow worker might."""
        self.start(take(sorted(self.state.units), pick), worker)

    @rule(worker=workers)
    def start_all_that_is_ready(self, worker):
        for unit in ready_units(self.state):
            self.start(unit, worker)

    def start(self, unit, worker):
        entry = self.state.units.get(unit)
        lease = entry and entry.lease
        claim = self.claim(unit, worker)
        if claim:
            assert is_free(lease, self.now)
            self.claims.append(claim)

    @precondition(lambda self: self.claims)
    @rule(pick=picks)
    def finish(self, pick):
        self.commit(take(self.claims, pick))

    @rule(worker=workers)
    def renew(self, worker):
        seconds = DEFAULT_LEASE_SECONDS[worker]
        full_lease = pytest.approx(self.now + seconds)
        is_holder = control.holds_optimiser(self.state, worker)
        assert self.ledger.renew_optimiser("j", worker, seconds) == is_holder
        own = [claim for claim in self.claims if claim.worker == worker]
        for claim in own:
            is_renewed = self.ledger.renew_claim("j", claim.unit, claim.fence, seconds)
            assert is_renewed == self.is_valid(claim)
        self.state = snapshot(self.ledger)
        if is_holder:
            assert self.state.holder.expires == full_lease
        for claim in filter(self.is_valid, own):
            assert self.state.units[claim.unit].lease.expires == full_lease

    @rule()
    def archive(self):
        self.change(committing.mark_archived, self.state.step, self.state.evaluated_step)

    # What goes wrong.

    @rule(seconds=st.sampled_from([1, 4, 11]))
    def wait(self, seconds):
        """Lets time pass in which the job is looked at, and no lease is renewed."""
        for _ in range(seconds):
            self.pass_time(1)
            self.change(claiming.notice_lapses)

    @precondition(lambda self: self.clocked.is_shared)
    @rule(seconds=st.sampled_from([20, 1000, -3600]))
    def fall_silent(self, seconds):
        """Lets time pass in which no worker gets through, or sets the clock. No lease may end."""
        safe_until = self.now + 1
        leases = {unit: entry.lease for unit, entry in self.state.units.items()}
        safe = {unit: lease for unit, lease in leases.items() if not is_free(lease, safe_until)}
        holder = self.state.holder
        is_holder_safe = not is_free(holder, safe_until)
        self.pass_time(seconds)
        if is_holder_safe:
            assert not self.change(control.take_optimiser, "newcomer", RUNTIME)
        for unit, lease in safe.items():
            assert not self.claim(unit, lease.worker)

    @precondition(lambda self: self.claims)
    @rule(pick=picks)
    def die(self, pick):
        take(self.claims, pick)

    @precondition(lambda self: self.claims)
    @rule(pick=picks, able=st.sampled_from([[], [Able("w"), Able("v")]]))
    def fail(self, pick, able):
        claim = take(self.claims, pick)
        failure = failing.Failure(claim.worker, "a test")
        self.change(failing.give_up, claim.unit, claim.fence, failure, able)
        assert not self.is_valid(claim)

    @precondition(lambda self: self.claims)
    @rule(pick=picks)
    def find_a_batch_lost(self, pick):
        claim = take(self.claims, pick)
        inputs = inputs_of(self.state, claim.unit)
        if self.is_valid(claim) and inputs:
            writers = inputs[-1]
            self.change(failing.sample_again, claim.unit, claim.fence, [writers[0].batch])
            self.committed = [unit for unit in self.committed if unit not in writers]

    @precondition(lambda self: self.claims)
    @rule(pick=picks, outage=outages)
    def hand_back(self, pick, outage):
        claim = take(self.claims, pick)
        unit = claim.unit
        before = copy.deepcopy(self.state)
        was_valid = self.is_valid(claim)
        self.change(claiming.hand_back, unit, claim.fence, outage)
        if not was_valid:
            assert contents(self.state) == contents(before)
            return
        assert self.state.units[unit].lease is None
        assert self.state.units[unit].retries == before.units[unit].retries
        if outage:
            assert self.state.outage
        if outage and self.state.served_as(unit.stage) == "update":
            assert not control.holds_optimiser(self.state, claim.worker)

    @rule(fault=faults)
    def pause(self, fault):
        was_active = self.state.is_active
        batches = self.state.units.outputs()
        self.change(control.pause, fault)
        assert not self.state.is_active
        if not self.state.has_ended:
            assert self.state.units.outputs() == batches
        if was_active and fault:
            assert (self.state.holder, self.state.error) == (None, fault)

    @precondition(lambda self: self.claims)
    @rule(pick=picks)
    def pause_for_a_failing_reward(self, pick):
        claim = take(self.claims, pick)
        may_pause = self.is_valid(claim) and (self.state.is_active or self.state.yielding)
        failure = failing.Failure(claim.worker, "the reward fails", "pause")
        self.change(failing.give_up, claim.unit, claim.fence, failure)
        if may_pause:
            assert not self.state.is_active
            assert not self.state.units.outputs()
            self.forget_unfinished_batches()

    @precondition(lambda self: self.state.holder)
    @rule()
    def yield_optimiser(self):
        holder = self.state.holder
        update = self.state.units.get(Unit("update", self.state.step + 1))
        is_updating = update is not None and not is_free(update.lease, self.now)
        self.change(control.yield_optimiser, holder.worker, "a test")
        if self.state.holder:
            assert self.state.yielding
        elif not is_free(holder, self.now):
            assert not is_updating
            assert self.state.step == max(self.state.checkpoints, default=0)

    @precondition(lambda self: self.state.state == "paused")
    @rule()
    def resume(self):
        self.change(control.resume, len(STEPS))
        assert self.state.is_active or self.state.state == "succeeded"
        assert not self.state.yielding

    @rule()
    def save_redis(self):
        self.copies.append(self.copy())

    @rule(pick=picks)
    def lose_writes_and_restore(self, pick):
        """Takes the ledger back to an earlier copy, while the store has the present state."""
        stored = self.state
        earlier = self.copies[-1 - pick % len(self.copies)]
        self.ledger.delete("j")
        for unit, entry in earlier.state.units.items():
            if entry.output:
                self.ledger.write_batch("j", entry.output, unit.key.encode())
        self.ledger.create(copy.deepcopy(earlier.state))
        self.state = snapshot(self.ledger)
        is_behind = has_lost_something(self.state, stored)
        self.change(restoring.restore, stored)
        if is_behind:
            assert (self.state.step, self.state.restores) == (stored.step, stored.restores + 1)
            assert (self.state.holder, dict(self.state.units)) == (None, {})
            self.forget_unfinished_batches()
        else:
            assert contents(self.state) == contents(earlier.state)
            self.committed = list(earlier.committed)
            self.copies = self.copies[: len(self.copies) - pick % len(self.copies)]

    # Trouble in the middle of a chosen unit, which chance alone would seldom arrange.

    def work_until_running(self, target):
        """Has the holder work until it has claimed a unit of this stage and kind, if it can."""
        if self.state.state == "paused":
            self.resume()
        self.take_optimiser("w")
        for _ in range(20):
            entries = self.state.units
            free = [u for u in ready_units(self.state) if is_free(entries[u].lease, self.now)]
            if not free:
                break
            worker = self.state.holder.worker
            wanted = [unit for unit in free if (unit.stage, unit.kind) == target]
            if wanted:
                self.start(wanted[0], worker)
                return True
            self.commit(self.claim(free[0], worker))
        return False

    @rule(target_unit=targets, outage=outages)
    def hand_back_during(self, target_unit, outage):
        if self.work_until_running(target_unit):
            self.hand_back(0, outage)

    @rule(target_unit=targets, fault=faults, resumes_at_once=st.booleans())
    def pause_during(self, target_unit, fault, resumes_at_once):
        if self.work_until_running(target_unit):
            self.pause(fault)
            if resumes_at_once:
                self.resume()

    @rule(target_unit=targets)
    def yield_during(self, target_unit):
        if self.work_until_running(target_unit):
            self.yield_optimiser()
            self.finish(0)

    @rule(worker=workers)
    def compete_while_a_version_is_published(self, worker):
        if self.work_until_running(("update", "version")):
            self.start_all_that_is_ready(worker)
            self.pass_time(1)
            self.renew(worker)
            self.finish(0)

    # What must be so.

    @invariant()
    def nothing_commits_twice(self):
        assert len(set(self.committed)) == len(self.committed)

    @invariant()
    def only_a_job_with_a_holder_runs_or_yields(self):
        if self.state.state == "running" or self.state.yielding:
            assert self.state.holder

    @invariant()
    def a_paused_or_yielding_job_only_saves_its_work(self):
        if self.state.state != "running" or self.state.yielding:
            assert {unit.kind for unit in ready_units(self.state)} <= {"version", "checkpoint"}

    @invariant()
    def the_ledger_has_the_committed_batches_and_finds_the_waiting_units(self):
        assert self.clocked.batches() == self.state.units.outputs()
        lanes = [opening.lane for opening in openings(self.state)]
        found = self.ledger.change("j", lambda job, now: list(map(job.units.first_waiting, lanes)))
        assert found == [self.state.units.first_waiting(lane) for lane in lanes]

    def teardown(self):
        """Has one healthy worker finish the job, and checks all that was committed."""
        if self.state is None or sys.exception():
            return
        self.change(control.resume, len(STEPS))
        for _ in range(200):
            if self.state.has_ended:
                break
            self.work_a_round("w")
            self.pass_time(1)
        assert (self.state.state, self.state.units.outputs()) == ("succeeded", set())
        self.nothing_commits_twice()
        assert self.steps_updated("train") == STEPS
        assert self.steps_updated("version") == STEPS
        assert self.steps_updated("eval") == [0, 3, 4]
        assert {2, 4} <= set(self.steps_updated("checkpoint"))
        for step in STEPS:
            sampled = [
                unit
                for unit in self.committed
                if (unit.stage, unit.step, unit.kind) == ("generate", step, "train")
            ]
            assert len(sampled) == self.batches_needed(step)

    def steps_updated(self, kind):
        return [unit.step for unit in self.committed if (unit.stage, unit.kind) == ("update", kind)]

    def batches_needed(self, step):
        """Returns the batches of the fewest rounds that give the step two informative groups."""
        for rounds in range(1, self.state.sampling_rounds + 1):
            batches = rounds * self.state.batches_per_step
            if sum(informative_groups(step, batch) for batch in range(batches)) >= 2:
                break
        return batches


def test_in_memory():
    clocked = ClockedMemory()
    quick = settings(max_examples=40, stateful_step_count=30, phases=PHASES)
    run_state_machine_as_test(lambda: Job(clocked), settings=quick)


def test_in_redis(redis_url, monkeypatch):
    clocked = ClockedRedis(redis_url, monkeypatch)
    quick = settings(max_examples=15, stateful_step_count=30, phases=PHASES)
    run_state_machine_as_test(lambda: Job(clocked), settings=quick)
