"""Works out which units of a job can run. These are pure functions of its state."""

from typing import NamedTuple

from rollq.schemas.report import Report
from rollq.workers.plan.state import JobState, Sampling
from rollq.workers.plan.units import Kind, Lane, Unit, UnitState


class Opening(NamedTuple):
    """A lane whose units may be claimed now, once they are in the job's table."""

    lane: Lane
    holder_only: bool


def sampling_version(state: JobState, step: int) -> int:
    """Returns the version that samples the rollouts of this step."""
    return max(0, step - 1 - state.staleness)


def version_of(state: JobState, unit: Unit) -> int:
    """Returns the version whose rollouts or weights the unit works on."""
    return sampling_version(state, unit.step) if unit.kind == "train" else unit.step


def awaits_evaluation(state: JobState) -> bool:
    """Returns whether the last finished step is due an evaluation that it has not had."""
    if not state.eval_every or state.step <= state.evaluated_step:
        return False
    return state.step % state.eval_every == 0 or state.step in (state.first_step, state.last_step)


def awaits_version(state: JobState) -> bool:
    """Returns whether the version of the last finished step has yet to be published.

    Version 0 has to be, if it comes from another job.
    """
    return state.published_step < state.step or state.lacks_model


def awaits_checkpoint(state: JobState) -> bool:
    """Returns whether the last finished step is due a checkpoint that it does not have."""
    is_wanted = state.checkpoint_due or state.yielding
    return is_wanted and state.step > max(state.checkpoints, default=0)


def needs_unpublished(state: JobState, unit: Unit) -> bool:
    """Returns whether the unit runs a version that is not in the store yet."""
    return unit.stage in state.loading_stages and version_of(state, unit) > state.published_step


def claimed(state: JobState, unit: Unit, fence: str) -> UnitState | None:
    """Returns the unit's entry if its claim has this fence.

    A fence stays valid, even past its lease, until another claim replaces it.
    """
    entry = state.units.get(unit)
    if entry and entry.lease and entry.lease.fence == fence:
        return entry
    return None


def sampling_of(state: JobState, step: int, kind: Kind) -> Sampling | None:
    """Returns the batches that a step or its evaluation has begun, if it has begun any."""
    return next((s for s in state.samplings if (s.step, s.kind) == (step, kind)), None)


def inputs_of(state: JobState, unit: Unit) -> list[list[Unit]]:
    """Returns, for each batch that the unit reads, the units that have written its columns."""
    stages = state.stages_of(unit.kind)
    if unit.stage == "update":
        sampling = sampling_of(state, unit.step, unit.kind)
        batches = range(sampling.batches if sampling else 0)
    else:
        stages = stages[: stages.index(unit.stage)]
        batches = range(unit.batch, unit.batch + 1) if stages else range(0)
    return [[Unit(stage, unit.step, batch, unit.kind) for stage in stages] for batch in batches]


def entries_of(state: JobState, step: int, kind: Kind = "train") -> dict[Unit, UnitState]:
    """Returns a step's units of one kind, batch by batch. It reads the whole table."""
    units = [unit for unit in state.units if (unit.step, unit.kind) == (step, kind)]
    return {unit: state.units[unit] for unit in sorted(units, key=lambda unit: unit.batch)}


def reports_of(state: JobState, step: int, kind: Kind = "train") -> list[Report]:
    """Returns the reports of a step's committed units of one kind."""
    return [entry.report for entry in entries_of(state, step, kind).values() if entry.report]


def samplings_wanted(state: JobState) -> list[tuple[Kind, int]]:
    """Returns the evaluation and the steps whose batches may run, oldest first."""
    if state.state != "running" or state.yielding or state.lacks_model:
        return []
    next_step = state.step + 1
    # Later steps are sampled by versions that do not exist yet.
    last_step = min(state.last_step, next_step + state.staleness)
    wanted: list[tuple[Kind, int]] = [("eval", state.step)] if awaits_evaluation(state) else []
    return wanted + [("train", step) for step in range(next_step, last_step + 1)]


def updates_wanted(state: JobState) -> list[Unit]:
    """Returns the update units that may run once they have their batches."""
    if state.state != "running" and not state.yielding:
        return []
    if awaits_version(state):
        # An evaluation may make this version the best, which must then be in the store.
        return [Unit("update", state.step, kind="version")]
    # These are of the latest version, so they delay the next update but not its sampling.
    before_next = []
    if awaits_checkpoint(state):
        before_next.append(Unit("update", state.step, kind="checkpoint"))
    if state.yielding:
        return before_next
    if awaits_evaluation(state):
        before_next.append(Unit("update", state.step, kind="eval"))
    if before_next or state.step >= state.last_step:
        return before_next
    return [Unit("update", state.step + 1)]


def openings(state: JobState) -> list[Opening]:
    """Returns the lanes in which workers may claim units. It does not read the table."""
    found = [Opening(Lane.of_unit(unit), holder_only=True) for unit in updates_wanted(state)]
    for kind, step in samplings_wanted(state):
        for stage in state.stages_of(kind):
            first = Unit(stage, step, 0, kind)
            lane = Lane.of_step(stage, step, kind)
            if state.is_fused(first):
                found.append(Opening(lane, holder_only=True))
            elif not needs_unpublished(state, first):
                found.append(Opening(lane, holder_only=False))
            elif stage in state.unshared:
                found.append(Opening(lane, holder_only=True))
    return found


def ready_units(state: JobState) -> list[Unit]:
    """Returns the uncommitted units that may run, claimed or not, in their order."""
    lanes = [opening.lane for opening in openings(state)]
    ready = [unit for unit in state.units.unfinished() if any(lane.has(unit) for lane in lanes)]
    return sorted(ready, key=lambda unit: unit.order)
