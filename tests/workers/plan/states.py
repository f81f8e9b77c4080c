"""Makes a job's state and drives it through its transitions, with no worker and no ledger."""

from rollq.schemas.report import Report
from rollq.workers.plan import control, transitions
from rollq.workers.plan.leases import LEASE_SECONDS
from rollq.workers.plan.planner import ready_units
from rollq.workers.plan.state import JobState, Manifest, Record, Runtime, StepRecord

RUNTIME = Runtime(dtype="float32", engine="transformers")


def started(steps=2, batches=1, staleness=0, lease_seconds=LEASE_SECONDS, **fields):
    """Returns the state of a job whose optimiser the worker `w` took at time 0."""
    # Seen in the future, so that no time in a test counts as silence.
    fields = {"id": "j", "name": "j", "seen_at": 1e12} | fields
    state = JobState(steps=steps, batches_per_step=batches, staleness=staleness, **fields)
    assert ready_units(state) == []
    assert control.take_optimiser(state, 0, "w", RUNTIME, lease_seconds)
    return state


def commit(state, now, unit, fence, report=None):
    """Commits a unit of any kind with a made-up result."""
    report = report or Report()
    if unit.stage != "update":
        return transitions.commit_batch(state, now, unit, fence, report)
    manifest = Manifest(folder=fence, files={})
    if unit.kind == "checkpoint":
        return transitions.commit_checkpoint(state, now, unit, fence, manifest, report)
    if unit.kind == "version":
        trained = state.records.get(unit.step)
        if not trained:
            return False
        return transitions.commit_version(state, now, trained, fence, manifest, None, report)
    if unit.kind == "eval":
        record = Record(step=unit.step, fence=fence, rollouts=manifest, metrics={})
        return transitions.commit_evaluation(state, now, record, report)
    record = StepRecord(step=unit.step, fence=fence, rollouts=manifest, metrics={})
    unshared = ["generate"] if unit.step % 2 else []
    return transitions.commit_step(state, now, record, report, 120, unshared)
