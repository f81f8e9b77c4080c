"""The transitions of a job's units. Each edits the state in place, with no I/O.

The ledger applies one atomically, and applies it again if the reply was lost: so each is safe
to repeat.
"""

from collections.abc import Callable

from rollq.pipeline.report import Report
from rollq.pipeline.symptoms import watch
from rollq.workers.control import (
    end,
    holds_optimiser,
    move_on,
    note,
    note_outage,
    pause_for,
    release_optimiser,
)
from rollq.workers.costs import cost_metrics, evaluation_costs
from rollq.workers.leases import LEASE_SECONDS, allow_for_silence, is_free
from rollq.workers.planner import ready_units, sampling_version
from rollq.workers.state import (
    Checkpoint,
    JobState,
    Lease,
    Manifest,
    Record,
    StepRecord,
    Unit,
    UnitState,
)
from rollq.workers.stopping import apply_stop_rules

ROLLING_CHECKPOINTS = 2


def publish(state: JobState, now: float, is_lost: Callable[[Unit, float], bool]) -> list[Unit]:
    """The units that need a message: new ones, and those whose worker or message is lost."""
    if state.holder is None:
        return []
    allow_for_silence(state, now)
    move_on(state, now)
    due = []
    for unit in ready_units(state):
        entry = state.units[unit.key]
        if is_free(entry.lease, now) and (
            entry.published_at is None
            or (entry.lease and entry.published_at < entry.lease.expires)
            or is_lost(unit, now - entry.published_at)
        ):
            entry.published_at = now
            due.append(unit)
    return due


def claim(state: JobState, now: float, unit: Unit, worker: str, token: str) -> bool:
    if _claimed(state, unit, token):
        return True
    if unit not in ready_units(state):
        return False
    allow_for_silence(state, now)
    entry = state.units[unit.key]
    if not is_free(entry.lease, now) or (
        unit.stage == "update" and not holds_optimiser(state, worker)
    ):
        return False
    if entry.lease:
        cause = "its worker died. If it was killed for memory, lower the micro-batch sizes."
        give_up(state, now, unit, entry.lease.token, cause, retry=True)
        if state.has_ended:
            return False
    entry.lease = Lease(worker=worker, token=token, expires=now + LEASE_SECONDS)
    entry.wait_seconds = now - entry.ready_at
    return True


def renew(state: JobState, now: float, unit: Unit, token: str) -> bool:
    allow_for_silence(state, now)
    if (entry := _claimed(state, unit, token)) and entry.lease:
        entry.lease.expires = now + LEASE_SECONDS
    return entry is not None


def commit_batch(state: JobState, now: float, unit: Unit, token: str, report: Report) -> bool:
    if entry := _claimed(state, unit, token):
        entry.lease, entry.output, entry.report = None, token, report
        _committed(state, now, report)
    return unit.key in state.units and state.units[unit.key].output == token


def commit_step(
    state: JobState, now: float, record: StepRecord, report: Report, tokens: int
) -> bool:
    """Makes the step's version exist, and puts its statistics in the outbox."""
    step = record.step
    if entry := _claimed(state, Unit("update", step), record.token):
        entry.report = report
        metrics = record.metrics | cost_metrics(state, step, tokens, now)
        state.records[step] = record.model_copy(update={"metrics": metrics, "ended_at": now})
        state.step, state.progressed_at = step, now
        state.checkpoint_due = _checkpoint_is_due(state, now)
        symptoms = watch(
            state.history, step, metrics, state.steps - state.first_step, state.in_groups
        )
        warnings = {kind: text for kind, text in symptoms.items() if kind not in state.mute}
        report = report.model_copy(update={"warnings": report.warnings | warnings})
        apply_stop_rules(state, now, metrics)
        _committed(state, now, report, f"{step}.", "checkpoint")
    return step in state.records and state.records[step].token == record.token


def commit_evaluation(state: JobState, now: float, record: Record, report: Report) -> bool:
    step = record.step
    if entry := _claimed(state, Unit("update", step, kind="eval"), record.token):
        entry.report = report
        metrics = record.metrics | evaluation_costs(state, step)
        state.evaluations[step] = record.model_copy(update={"metrics": metrics, "ended_at": now})
        if step > state.first_step:
            apply_stop_rules(state, now, metrics)
        _committed(state, now, report, "eval")
    return step in state.evaluations and state.evaluations[step].token == record.token


def commit_checkpoint(
    state: JobState, now: float, unit: Unit, token: str, manifest: Manifest, report: Report
) -> bool:
    if _claimed(state, unit, token):
        oldest = sampling_version(state, unit.step + 1)
        state.checkpoints[unit.step] = Checkpoint(
            manifest=manifest,
            versions=[r.version.folder for step, r in state.records.items() if step >= oldest],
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
    state: JobState, now: float, unit: Unit, token: str, cause: str, retry: bool, trace: str = ""
) -> None:
    """Ends an attempt that failed, and with it the job, unless another attempt might succeed."""
    if (entry := _claimed(state, unit, token)) and entry.lease:
        if retry:
            note(state, now, f"{unit.key} failed on {entry.lease.worker}: {cause}\n{trace}".strip())
        entry.lease = entry.published_at = None
        entry.retries += 1
        if not retry or entry.retries >= state.unit.attempts:
            attempts = f" after {entry.retries} attempts" if retry else ""
            what = {"train": "Step", "eval": "The evaluation of step"}
            subject = f"{what.get(unit.kind, 'The checkpoint of step')} {unit.step}"
            end(state, now, "failed", f"{subject} stopped in {unit.stage}{attempts}: {cause}")
        move_on(state, now)


def pause_at(state: JobState, now: float, unit: Unit, token: str, cause: str) -> None:
    """Ends an attempt that met trouble which the user must see to."""
    if _claimed(state, unit, token):
        pause_for(state, now, cause)


def hand_back(
    state: JobState, now: float, unit: Unit, token: str, outage: str | None = None
) -> None:
    """Ends an attempt that was not the unit's fault, and so does not count."""
    if (entry := _claimed(state, unit, token)) and (lease := entry.lease):
        # After an outage it is published again only once its message counts as lost.
        entry.lease, entry.published_at = None, now if outage else None
        if outage:
            note_outage(state, now, lease.worker, outage)
        if outage and unit.stage == "update":
            # It may be the only worker that is cut off.
            release_optimiser(state, now, lease.worker)
        move_on(state, now)


def mark_archived(state: JobState, now: float, step: int, evaluated_step: int = -1) -> None:
    state.evaluations = {n: entry for n, entry in state.evaluations.items() if n >= evaluated_step}
    state.archived_step = max(state.archived_step, min(step, state.step))
    # One more than the planner needs, whose version an export may be copying.
    oldest = min(state.archived_step, sampling_version(state, state.step + 1) - 1)
    state.records = {number: record for number, record in state.records.items() if number >= oldest}


def _claimed(state: JobState, unit: Unit, token: str) -> UnitState | None:
    """A token holds, even past its lease, until another claim replaces it."""
    entry = state.units.get(unit.key)
    return entry if entry and entry.lease and entry.lease.token == token else None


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
