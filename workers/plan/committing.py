"""The transitions that accept a unit's result, and that forget it once the store has it.

Each commit returns whether the ledger has that very result, so a repeat gives the same answer.
"""

from collections.abc import Sequence

from rollq.pipeline.metrics.symptoms import NEVER_PASSED, has_passes, watch
from rollq.schemas.job import Stage
from rollq.schemas.metrics import Metrics
from rollq.schemas.report import Report
from rollq.schemas.sections.recovery import AUTO_MINUTES, AUTO_SHARE
from rollq.workers.plan.control import move_on, warn
from rollq.workers.plan.costs import cost_metrics, evaluation_costs
from rollq.workers.plan.entering import enter_after
from rollq.workers.plan.failures.voting import votes_in
from rollq.workers.plan.planner import claimed, entries_of, sampling_version
from rollq.workers.plan.records import Checkpoint, Delta, Manifest, Record, StepRecord
from rollq.workers.plan.state import JobState
from rollq.workers.plan.stopping import apply_stop_rules
from rollq.workers.plan.units import Kind, Span, Unit

# How many of the latest checkpoints are kept, besides the permanent ones.
ROLLING_CHECKPOINTS = 2


def commit_batch(state: JobState, now: float, unit: Unit, fence: str, report: Report) -> bool:
    """Accepts the batch that was written under this fence as the unit's output."""
    if claimed(state, unit, fence):
        _end_attempt(state, now, unit, report)
        state.units[unit].output = fence
        enter_after(state, now, unit)
        _after_commit(state, now, report.warnings)
    return unit in state.units and state.units[unit].output == fence


def commit_step(
    state: JobState,
    now: float,
    record: StepRecord,
    report: Report,
    tokens: int,
    unshared: Sequence[Stage] = (),
) -> bool:
    """Accepts a step's update, which finishes the step. Its version follows as another unit."""
    step = record.step
    update = Unit("update", step)
    if claimed(state, update, record.fence):
        _end_attempt(state, now, update, report)
        metrics = record.metrics | cost_metrics(state, step, tokens, now)
        additions = {"metrics": metrics, "ended_at": now}
        state.records[step] = record.model_copy(update=additions)
        state.step = step
        state.progressed_at = now
        state.unshared = list(unshared)
        state.checkpoint_due = _checkpoint_is_due(state, now)
        warnings = report.warnings | _watch_for_symptoms(state, metrics)
        apply_stop_rules(state, now, metrics)
        _drop_units(state, step, "train")
        # A checkpoint that was begun for a pause is of no use once the job has gone on.
        _drop_units(state, step - 1, "checkpoint")
        _after_commit(state, now, warnings)
    return step in state.records and state.records[step].fence == record.fence


def commit_version(
    state: JobState,
    now: float,
    trained: StepRecord,
    fence: str,
    version: Manifest,
    delta: Delta | None,
    report: Report,
) -> bool:
    """Accepts the published version of a finished step.

    It needs no claim: any worker's copy of that step will do, even once the job is cancelled.
    """
    record = state.records.get(trained.step)
    if record is None:
        return False
    if record.fence == trained.fence and record.version is None:
        publishing = Unit("update", trained.step, kind="version")
        if claimed(state, publishing, fence):
            _end_attempt(state, now, publishing, report)
        costs = report.metrics | {"update/publish_seconds": report.seconds}
        record.version = version
        record.delta = delta
        record.metrics = record.metrics | costs
        apply_stop_rules(state, now, costs)
        _drop_units(state, trained.step, "version")
        _after_commit(state, now, report.warnings)
    return record.version == version


def commit_start(state: JobState, now: float, fence: str, model: Manifest, report: Report) -> bool:
    """Accepts the job's copy of the other job's version that it starts from."""
    assert state.origin
    copying = Unit("update", 0, kind="version")
    if claimed(state, copying, fence):
        _end_attempt(state, now, copying, report)
        state.origin.model = model
        state.changes += 1
        _drop_units(state, 0, "version")
        _after_commit(state, now, report.warnings)
    return state.origin.model == model


def commit_evaluation(state: JobState, now: float, record: Record, report: Report) -> bool:
    """Accepts the evaluation of a step, which may make that step the best."""
    step = record.step
    gathering = Unit("update", step, kind="eval")
    if claimed(state, gathering, record.fence):
        _end_attempt(state, now, gathering, report)
        metrics = record.metrics | evaluation_costs(state, step)
        state.evaluations[step] = record.model_copy(update={"metrics": metrics, "ended_at": now})
        if step > state.first_step:
            value = metrics.get(state.ranking_metric)
            if value is not None and _beats_the_best(state, value):
                state.best = step, value
            apply_stop_rules(state, now, metrics)
        if has_passes(metrics):
            state.warnings.pop(NEVER_PASSED, None)
        _drop_units(state, step, "eval")
        _after_commit(state, now, report.warnings)
    return step in state.evaluations and state.evaluations[step].fence == record.fence


def commit_checkpoint(
    state: JobState, now: float, unit: Unit, fence: str, manifest: Manifest, report: Report
) -> bool:
    """Accepts a checkpoint, and forgets the older ones that it replaces."""
    if claimed(state, unit, fence):
        _end_attempt(state, now, unit, report)
        oldest = sampling_version(state, unit.step + 1)
        needed = [record for step, record in state.records.items() if step >= oldest]
        state.checkpoints[unit.step] = Checkpoint(
            manifest=manifest,
            versions=sorted({folder for record in needed for folder in record.version_folders}),
            permanent=_is_multiple(unit.step, state.checkpoint.keep_every),
        )
        latest = sorted(state.checkpoints)[-ROLLING_CHECKPOINTS:]
        state.checkpoints = {
            step: checkpoint
            for step, checkpoint in state.checkpoints.items()
            if checkpoint.permanent or step in latest
        }
        state.checkpoint_due = False
        state.checkpointed_at = now
        # A new holder first has to catch up, which the next checkpoint will not cost.
        state.checkpoint_seconds = report.seconds - report.load_seconds
        _drop_units(state, unit.step, "checkpoint")
        _after_commit(state, now, report.warnings)
    return unit.step in state.checkpoints and state.checkpoints[unit.step].manifest == manifest


def mark_archived(state: JobState, now: float, step: int, evaluated_step: int = -1) -> None:
    """Notes that the store has the records up to these steps, and drops those not needed here."""
    state.evaluations = {
        number: record for number, record in state.evaluations.items() if number >= evaluated_step
    }
    state.archived_step = max(state.archived_step, min(step, state.published_step))
    # One more than the planner needs, whose version an export may be copying.
    oldest_needed = sampling_version(state, state.step + 1) - 1
    oldest_kept = min(state.archived_step, oldest_needed)
    state.records = {
        number: record
        for number, record in state.records.items()
        if number >= oldest_kept or number in state.marked_steps
    }
    for record in state.records.values():
        if record.step <= state.archived_step:
            record.spans = []
    state.units.drop_spans(up_to=state.archived_step)


def unarchived_records(state: JobState, now: float) -> list[StepRecord]:
    """Returns the records that the store does not have yet, each with its spans."""
    records = [state.records[step] for step in range(state.archived_step + 1, state.step + 1)]
    return [
        # Only a record of format 1 has spans of its own.
        record.model_copy(update={"spans": record.spans + state.units.spans_of(record.step)})
        for record in records
    ]


def _end_attempt(state: JobState, now: float, unit: Unit, report: Report) -> None:
    """Ends the lease of a unit that succeeded, and keeps its report and its span."""
    entry = state.units[unit]
    assert entry.lease
    worker = entry.lease.worker
    span = Span(unit, worker, start=round(now - report.seconds, 3), end=round(now, 3))
    state.units.add_span(state.step + 1, span)
    entry.lease = None
    entry.report = report
    # Neither a failure at this unit nor an earlier one of this worker speaks against the job now.
    own_votes = [vote for vote in votes_in(state, unit.stage) if vote.worker == worker]
    state.votes = [vote for vote in state.votes if vote.unit != unit and vote not in own_votes]


def _drop_units(state: JobState, step: int, kind: Kind) -> None:
    """Forgets a step's units of one kind, with their batches and failures."""
    for unit in entries_of(state, step, kind):
        del state.units[unit]
    state.samplings = [s for s in state.samplings if (s.step, s.kind) != (step, kind)]
    state.votes = [v for v in state.votes if (v.unit.step, v.unit.kind) != (step, kind)]


def _after_commit(state: JobState, now: float, warnings: dict[str, str]) -> None:
    """Keeps the first warning of each kind, ends any outage, and moves the job on."""
    for kind, text in warnings.items():
        warn(state, now, kind, text)
    state.outage = None
    move_on(state, now)


def _watch_for_symptoms(state: JobState, metrics: Metrics) -> dict[str, str]:
    """Adds the last finished step to the job's history, and returns its unmuted warnings."""
    length = state.steps - state.first_step
    symptoms = watch(state.history, state.step, metrics, length, in_groups=state.in_groups)
    return {kind: text for kind, text in symptoms.items() if kind not in state.mute}


def _beats_the_best(state: JobState, value: float) -> bool:
    if state.best is None:
        return True
    _step, best_value = state.best
    return state.is_better(value, best_value)


def _checkpoint_is_due(state: JobState, now: float) -> bool:
    config = state.checkpoint
    by_time = not config.every and now - state.checkpointed_at >= _checkpoint_interval(state)
    by_step = _is_multiple(state.step, config.every) or _is_multiple(state.step, config.keep_every)
    # The last is for whoever extends the job or branches from it.
    is_last = state.step == state.steps
    return by_time or by_step or is_last


def _checkpoint_interval(state: JobState) -> float:
    """Returns the seconds from the end of one checkpoint until the next is due."""
    if state.checkpoint.minutes != "auto":
        return 60 * state.checkpoint.minutes
    whole_cycle = state.checkpoint_seconds / AUTO_SHARE
    return max(60 * AUTO_MINUTES, whole_cycle - state.checkpoint_seconds)


def _is_multiple(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
