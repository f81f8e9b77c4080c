"""The transitions of a job's units. Each edits the state in place, with no I/O.

The ledger applies one atomically, and applies it again if the reply was lost: so each is safe
to repeat.
"""

from collections.abc import Callable, Sequence

from rollq.pipeline.metrics.symptoms import watch
from rollq.schemas.job import Stage
from rollq.schemas.report import Report
from rollq.workers.plan.control import (
    end,
    holds_optimiser,
    move_on,
    note,
    note_outage,
    pause_for,
    release_optimiser,
)
from rollq.workers.plan.costs import cost_metrics, evaluation_costs
from rollq.workers.plan.leases import LEASE_SECONDS, is_free
from rollq.workers.plan.planner import needs_unpublished, ready_units, sampling_version, version_of
from rollq.workers.plan.silence import allow_for_silence, mark_seen
from rollq.workers.plan.state import (
    Checkpoint,
    Delta,
    JobState,
    Lease,
    Manifest,
    Record,
    Span,
    StepRecord,
    Unit,
    UnitState,
)
from rollq.workers.plan.stopping import apply_stop_rules

ROLLING_CHECKPOINTS = 2
# A unit that has waited this long has found no idle worker.
UNWANTED_SECONDS = 0.5


def dispatch(state: JobState, now: float, is_lost: Callable[[Unit, float], bool]) -> list[Unit]:
    """The units that need a message: new ones, and those whose worker or message is lost."""
    if state.holder is None:
        return []
    allow_for_silence(state, now)
    move_on(state, now)
    due = []
    for unit in ready_units(state):
        entry = state.units[unit.key]
        if is_free(entry.lease, now) and (
            entry.dispatched_at is None
            or (entry.lease and entry.dispatched_at < entry.lease.expires)
            or is_lost(unit, now - entry.dispatched_at)
        ):
            entry.dispatched_at = now
            due.append(unit)
    return due


def claim(
    state: JobState,
    now: float,
    unit: Unit,
    worker: str,
    fence: str,
    lease_seconds: float = LEASE_SECONDS,
) -> bool:
    if claimed(state, unit, fence):
        return True
    if unit not in ready_units(state):
        return False
    allow_for_silence(state, now)
    entry = state.units[unit.key]
    is_for_holder = unit.stage == "update" or needs_unpublished(state, unit)
    if not is_free(entry.lease, now) or (is_for_holder and not holds_optimiser(state, worker)):
        return False
    if entry.lease:
        cause = "its worker died. If it was killed for memory, lower the micro-batch sizes."
        give_up(state, now, unit, entry.lease.fence, cause, retry=True)
        if state.has_ended:
            return False
    entry.lease = Lease(
        worker=worker, fence=fence, expires=now + lease_seconds, seconds=lease_seconds
    )
    mark_seen(state, now)
    entry.wait_seconds = now - entry.ready_at
    return True


def claim_alike(
    state: JobState,
    now: float,
    like: Unit,
    worker: str,
    fence: str,
    lease_seconds: float = LEASE_SECONDS,
) -> Unit | None:
    """Claims one more unit of that stage, kind and version, for an engine with room to spare."""
    for unit in ready_units(state):
        entry = state.units[unit.key]
        if claimed(state, unit, fence):
            return unit
        is_alike = (unit.stage, unit.kind) == (like.stage, like.kind)
        is_alike = is_alike and version_of(state, unit) == version_of(state, like)
        has_waited = entry.dispatched_at is None or now - entry.dispatched_at >= UNWANTED_SECONDS
        if (
            is_alike
            and has_waited
            and not entry.lease
            and claim(state, now, unit, worker, fence, lease_seconds)
        ):
            return unit
    return None


def renew(state: JobState, now: float, unit: Unit, fence: str) -> bool:
    allow_for_silence(state, now)
    if (entry := claimed(state, unit, fence)) and entry.lease:
        entry.lease.expires = now + entry.lease.seconds
    return entry is not None


def commit_batch(state: JobState, now: float, unit: Unit, fence: str, report: Report) -> bool:
    if entry := claimed(state, unit, fence):
        _finish(state, now, unit, entry, report)
        entry.output = fence
        _committed(state, now, report)
    return unit.key in state.units and state.units[unit.key].output == fence


def commit_step(
    state: JobState,
    now: float,
    record: StepRecord,
    report: Report,
    tokens: int,
    unshared: Sequence[Stage] = (),
) -> bool:
    """Its version follows as a unit of its own."""
    step = record.step
    if entry := claimed(state, unit := Unit("update", step), record.fence):
        _finish(state, now, unit, entry, report)
        metrics = record.metrics | cost_metrics(state, step, tokens, now)
        additions = {"metrics": metrics, "ended_at": now, "spans": state.spans}
        state.records[step] = record.model_copy(update=additions)
        state.step, state.progressed_at, state.spans = step, now, []
        state.unshared = list(unshared)
        state.checkpoint_due = _checkpoint_is_due(state, now)
        symptoms = watch(
            state.history, step, metrics, state.steps - state.first_step, state.in_groups
        )
        warnings = {kind: text for kind, text in symptoms.items() if kind not in state.mute}
        report = report.model_copy(update={"warnings": report.warnings | warnings})
        apply_stop_rules(state, now, metrics)
        _committed(state, now, report, f"{step}.", "checkpoint")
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
    """Needs no claim: any worker's copy of the step will do, even once the job is cancelled."""
    record, unit = state.records.get(trained.step), Unit("update", trained.step, kind="version")
    if record and record.fence == trained.fence and record.version is None:
        if entry := claimed(state, unit, fence):
            _finish(state, now, unit, entry, report)
        costs = report.metrics | {"update/publish_seconds": report.seconds}
        record.version, record.delta, record.metrics = version, delta, record.metrics | costs
        apply_stop_rules(state, now, costs)
        _committed(state, now, report, "version")
    return record is not None and record.version == version


def commit_evaluation(state: JobState, now: float, record: Record, report: Report) -> bool:
    step = record.step
    if entry := claimed(state, unit := Unit("update", step, kind="eval"), record.fence):
        _finish(state, now, unit, entry, report)
        metrics = record.metrics | evaluation_costs(state, step)
        state.evaluations[step] = record.model_copy(update={"metrics": metrics, "ended_at": now})
        if step > state.first_step:
            mean = metrics.get("eval/reward_mean")
            if mean is not None and (state.best is None or mean > state.best[1]):
                state.best = step, mean
            apply_stop_rules(state, now, metrics)
        _committed(state, now, report, "eval")
    return step in state.evaluations and state.evaluations[step].fence == record.fence


def commit_checkpoint(
    state: JobState, now: float, unit: Unit, fence: str, manifest: Manifest, report: Report
) -> bool:
    if entry := claimed(state, unit, fence):
        _finish(state, now, unit, entry, report)
        oldest = sampling_version(state, unit.step + 1)
        needed = [record for step, record in state.records.items() if step >= oldest]
        state.checkpoints[unit.step] = Checkpoint(
            manifest=manifest,
            versions=sorted({folder for record in needed for folder in record.version_folders}),
            permanent=_is_multiple(unit.step, state.checkpoint.keep_every),
        )
        latest = sorted(state.checkpoints)[-ROLLING_CHECKPOINTS:]
        state.checkpoints = {
            n: c for n, c in state.checkpoints.items() if c.permanent or n in latest
        }
        state.checkpoint_due, state.checkpointed_at = False, now
        _committed(state, now, report, "checkpoint")
    return unit.step in state.checkpoints and state.checkpoints[unit.step].manifest == manifest


def give_up(
    state: JobState, now: float, unit: Unit, fence: str, cause: str, retry: bool, trace: str = ""
) -> None:
    """Ends an attempt that failed, and with it the job, unless another attempt might succeed."""
    if (entry := claimed(state, unit, fence)) and entry.lease:
        if retry:
            note(state, now, f"{unit.key} failed on {entry.lease.worker}: {cause}\n{trace}".strip())
        entry.lease = entry.dispatched_at = None
        entry.retries += 1
        if not retry or entry.retries >= state.unit.attempts:
            attempts = f" after {entry.retries} attempts" if retry else ""
            what = {"train": "Step", "eval": "The evaluation of step"}
            subject = f"{what.get(unit.kind, f'The {unit.kind} of step')} {unit.step}"
            end(state, now, "failed", f"{subject} stopped in {unit.stage}{attempts}: {cause}")
        move_on(state, now)


def pause_at(state: JobState, now: float, unit: Unit, fence: str, cause: str) -> None:
    """Ends an attempt that met trouble which the user must see to."""
    if claimed(state, unit, fence):
        pause_for(state, now, cause)


def hand_back(
    state: JobState, now: float, unit: Unit, fence: str, outage: str | None = None
) -> None:
    """Ends an attempt that was not the unit's fault, and so does not count."""
    if (entry := claimed(state, unit, fence)) and (lease := entry.lease):
        # After an outage it is dispatched again only once its message counts as lost.
        entry.lease, entry.dispatched_at = None, now if outage else None
        if outage:
            note_outage(state, now, lease.worker, outage)
        if outage and unit.stage == "update":
            # It may be the only worker that is cut off.
            release_optimiser(state, now, lease.worker)
        move_on(state, now)


def mark_archived(state: JobState, now: float, step: int, evaluated_step: int = -1) -> None:
    state.evaluations = {n: entry for n, entry in state.evaluations.items() if n >= evaluated_step}
    state.archived_step = max(state.archived_step, min(step, state.published_step))
    # One more than the planner needs, whose version an export may be copying.
    oldest = min(state.archived_step, sampling_version(state, state.step + 1) - 1)
    state.records = {n: r for n, r in state.records.items() if n >= oldest or n == state.best_step}
    for record in state.records.values():
        record.spans = [] if record.step <= state.archived_step else record.spans


def claimed(state: JobState, unit: Unit, fence: str) -> UnitState | None:
    """A fence holds, even past its lease, until another claim replaces it."""
    entry = state.units.get(unit.key)
    return entry if entry and entry.lease and entry.lease.fence == fence else None


def _finish(state: JobState, now: float, unit: Unit, entry: UnitState, report: Report) -> None:
    assert entry.lease
    times = round(now - report.seconds, 3), round(now, 3)
    state.spans = [*state.spans, Span(unit, entry.lease.worker, *times)]
    entry.lease, entry.report = None, report


def _committed(state: JobState, now: float, report: Report, *finished: str) -> None:
    state.units = {key: unit for key, unit in state.units.items() if not key.startswith(finished)}
    for kind in report.warnings.keys() - state.warnings.keys():
        note(state, now, f"Warning: {report.warnings[kind]}")
    state.warnings, state.outage = report.warnings | state.warnings, None
    move_on(state, now)


def _checkpoint_is_due(state: JobState, now: float) -> bool:
    config, step = state.checkpoint, state.step
    by_time = not config.every and now - state.checkpointed_at >= 60 * config.minutes
    by_step = _is_multiple(step, config.every) or _is_multiple(step, config.keep_every)
    # The last is for whoever extends the job or branches from it.
    return by_time or by_step or step == state.steps


def _is_multiple(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
