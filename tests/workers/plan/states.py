"""Makes a job's state and drives it through its transitions, with no worker and no ledger."""

from rollq.schemas.report import Report
from rollq.workers.plan import claiming, committing, control
from rollq.workers.plan.leases import DEFAULT_LEASE_SECONDS
from rollq.workers.plan.planner import ready_units
from rollq.workers.plan.records import Manifest, Record, StepRecord
from rollq.workers.plan.state import JobState, Runtime

RUNTIME = Runtime(dtype="float32", engine="transformers")


def started(steps=2, batches=1, staleness=0, lease_seconds=DEFAULT_LEASE_SECONDS, **fields):
    """Returns the state of a job whose optimiser the worker `w` took at time 0."""
    fields = {"id": "j", "name": "j"} | fields
    state = JobState(steps=steps, batches_per_step=batches, staleness=staleness, **fields)
    assert ready_units(state) == []
    assert control.take_optimiser(state, 0, "w", RUNTIME, lease_seconds)
    return state


def waiting_units(state):
    """Returns the units that may run and need a worker."""
    return [unit for unit in ready_units(state) if state.units[unit].is_waiting]


def run_up_to(state, last):
    """Has `w` claim and commit units at time 0, until `last` is the first that is ready."""
    while (unit := ready_units(state)[0]) != last:
        assert claiming.claim(state, 0, unit, "w", unit.key)
        assert commit(state, 0, unit, unit.key)


def commit(state, now, unit, fence, report=None):
    """Commits a unit of any kind with a made-up result."""
    report = report or Report()
    if unit.stage != "update":
        return committing.commit_batch(state, now, unit, fence, report)
    manifest = Manifest(folder=fence, files={})
    if unit.kind == "checkpoint":
        return committing.commit_checkpoint(state, now, unit, fence, manifest, report)
    if unit.kind == "version":
        trained = state.records.get(unit.step)
        if not trained:
            return False
        return committing.commit_version(state, now, trained, fence, manifest, None, report)
    if unit.kind == "eval":
        record = Record(step=unit.step, fence=fence, rollouts=manifest, metrics={})
        return committing.commit_evaluation(state, now, record, report)
    record = StepRecord(step=unit.step, fence=fence, rollouts=manifest, metrics={})
    unshared = ["generate"] if unit.step % 2 else []
    return committing.commit_step(state, now, record, report, 120, unshared)
