"""Enters a job's units in its table as they become ready."""

from rollq.workers.plan.planner import (
    needs_unpublished,
    sampling_of,
    samplings_wanted,
    updates_wanted,
)
from rollq.workers.plan.state import JobState, Sampling
from rollq.workers.plan.units import Kind, Lane, Unit, UnitState


def enter(state: JobState, now: float, unit: Unit) -> None:
    """Enters a unit as ready, unless it is in the table."""
    if unit not in state.units:
        state.units[unit] = UnitState(ready_at=now)


def enter_after(state: JobState, now: float, committed: Unit) -> None:
    """Enters the units that have waited for a batch's unit, which is now committed."""
    following = committed.following(state.stages_of(committed.kind))
    waiting = [following] if following else []
    if state.is_fused(committed):
        waiting.append(committed._replace(batch=committed.batch + 1))
    for unit in waiting:
        if not state.is_fused(unit) or _is_next_for_the_gradient(state, unit):
            enter(state, now, unit)


def _is_next_for_the_gradient(state: JobState, unit: Unit) -> bool:
    """Returns whether a fused unit's batch is scored, and the batch before it has been added.

    So the gradient is summed in the order of the batches, whichever is scored first.
    """
    awaited = [unit._replace(stage="reward")]
    if unit.batch:
        awaited.append(unit._replace(batch=unit.batch - 1))
    return all(other in state.units and state.units[other].output for other in awaited)


def enter_ready_units(state: JobState, now: float) -> None:
    """Enters the batches that can be sampled, and the updates that have all their batches.

    Two commits at once may each see the other's batch as unfinished. The next call makes up for it.
    """
    for kind, step in samplings_wanted(state):
        sampling = sampling_of(state, step, kind)
        if sampling is None:
            _begin_sampling(state, now, step, kind)
        elif not sampling.is_complete:
            _extend_sampling(state, now, sampling)
    for update in updates_wanted(state):
        if _has_its_batches(state, update):
            enter(state, now, update)


def _begin_sampling(state: JobState, now: float, step: int, kind: Kind) -> None:
    """Enters the first round of batches, once some worker can have the weights for them."""
    first = Unit("generate", step, 0, kind)
    if needs_unpublished(state, first) and "generate" not in state.unshared:
        return
    sampling = Sampling(kind=kind, step=step)
    state.samplings.append(sampling)
    _add_round(state, now, sampling)


def _extend_sampling(state: JobState, now: float, sampling: Sampling) -> None:
    """Adds a round if dynamic sampling needs one.

    It waits until all earlier rounds are scored, so timing has no say.
    """
    step = sampling.step
    kind = sampling.kind
    unscored = [Lane.of_step("generate", step, kind), Lane.of_step("reward", step, kind)]
    if state.units.count_unfinished(unscored):
        return
    informative_groups = sum(
        entry.report.informative_groups
        for unit, entry in state.units.items()
        if entry.report and (unit.stage, unit.step, unit.kind) == ("reward", step, kind)
    )
    if informative_groups >= state.prompts_per_step or _has_every_round(state, sampling):
        sampling.is_complete = True
    else:
        _add_round(state, now, sampling)


def _add_round(state: JobState, now: float, sampling: Sampling) -> None:
    count = state.eval_batches if sampling.kind == "eval" else state.batches_per_step
    for batch in range(sampling.batches, sampling.batches + count):
        state.units[Unit("generate", sampling.step, batch, sampling.kind)] = UnitState(ready_at=now)
    sampling.batches += count
    sampling.is_complete = _has_every_round(state, sampling)


def _has_every_round(state: JobState, sampling: Sampling) -> bool:
    most = state.sampling_rounds * state.batches_per_step
    return sampling.kind == "eval" or sampling.batches >= most


def _has_its_batches(state: JobState, update: Unit) -> bool:
    stages = state.stages_of(update.kind)
    if not stages:
        return True
    sampling = sampling_of(state, update.step, update.kind)
    if sampling is None or not sampling.is_complete:
        return False
    lanes = [Lane.of_step(stage, update.step, update.kind) for stage in stages]
    return state.units.count_unfinished(lanes) == 0
