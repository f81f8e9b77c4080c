"""The transitions of a job's artifacts: which are owed to MLflow, tried again, or left out."""

from typing import NamedTuple

from rollq.workers.plan.control import note
from rollq.workers.plan.outbox.tracking import Artifact, Backlog, Retries, due_uploads
from rollq.workers.plan.outbox.turns import Patience, after_failure
from rollq.workers.plan.state import JobState

# The kinds that have an artifact for each step. Any other has one, which is replaced.
STEPWISE: tuple[Artifact, ...] = ("tables",)
NAMES: dict[Artifact, str] = {
    "job_file": "The artifact job.yaml",
    "report": "The report",
    "card": "The model card",
    "timeline": "The timeline",
    "evaluation": "The table of the evaluation's rollouts",
    "model": "The model",
    "tables": "A step's table or traces of rollouts",
}
# An earlier release's warning about the pictures that the report now has.
OF_OLD_HISTOGRAMS = "histograms_not_logged"


class Upload(NamedTuple):
    """One artifact, by its number in its kind's backlog."""

    kind: Artifact
    number: int


def ask_for(state: JobState, kind: Artifact) -> None:
    """Has the one artifact of a kind uploaded, and again if that is already under way."""
    backlog = state.tracking.backlogs.setdefault(kind, Backlog(first=1, last=0))
    backlog.last += 1


def ask_for_steps(state: JobState, kind: Artifact, first: int, last: int) -> None:
    """Adds the artifacts of these steps to a kind's backlog."""
    backlog = state.tracking.backlogs.setdefault(kind, Backlog(first=first, last=last))
    backlog.first = min(backlog.first, first)
    backlog.last = max(backlog.last, last)


def next_upload(state: JobState, now: float) -> Upload | None:
    """Chooses among what is due: first the kinds that have one artifact, then the oldest step."""
    due = [
        Upload(kind, backlog.first if kind in STEPWISE else backlog.last)
        for kind, backlog in due_uploads(state, now).items()
    ]
    return min(due, key=lambda upload: (upload.kind in STEPWISE, upload.number), default=None)


def mark_uploaded(state: JobState, now: float, upload: Upload) -> None:
    """Records that MLflow has an artifact."""
    backlog = state.tracking.backlogs.get(upload.kind)
    if backlog:
        backlog.retries = Retries()
        _move_past(state, upload)
    if upload.kind not in STEPWISE:
        _withdraw_warning(state, upload.kind)
    if upload.kind == "report":
        state.tracking.reported_at = now
        if state.warnings.pop(OF_OLD_HISTOGRAMS, None):
            ask_for_check(state, now)


def mark_refused(state: JobState, now: float, upload: Upload, error: str) -> None:
    """Leaves an artifact out, and warns of the first of each kind."""
    tracking = state.tracking
    kind = upload.kind
    if _warning_key(kind) not in state.warnings:
        outcome = "logged or registered" if kind == "model" else "logged to MLflow"
        warning = (
            f"{NAMES[kind]} was not {outcome}: {error} Metrics are not affected. Once that is "
            f"mended, `rollq sync {state.id}` uploads what is missing."
        )
        state.warnings[_warning_key(kind)] = warning
        note(state, now, f"Warning: {warning}")
        ask_for_check(state, now)
    tracking.skipped[kind] = min(upload.number, tracking.skipped.get(kind, upload.number))
    _move_past(state, upload)


def mark_failed(
    state: JobState, now: float, upload: Upload, error: str, patience: Patience
) -> None:
    """Has an artifact tried again later, or leaves it out once its tries are used up.

    The next of its kind then gets one try. If that fails too, the whole backlog is left out, as
    waiting for each of a thousand steps to time out would take days.
    """
    backlog = state.tracking.backlogs.get(upload.kind)
    if backlog is None:
        return
    backlog.retries = after_failure(backlog.retries, now, error, patience)
    if backlog.retries.failures >= patience.tries:
        mark_refused(state, now, upload, error)
    if backlog.retries.failures > patience.tries:
        _move_past(state, Upload(upload.kind, backlog.last))


def ask_for_check(state: JobState, now: float) -> None:
    """Has the run looked at again: whether it is there, and has the job's tags and status."""
    state.tracking.checks_asked += 1


def ask_again(state: JobState, now: float) -> None:
    """Asks for all that was left out, and lets the run be filled anew in whichever MLflow."""
    tracking = state.tracking
    for kind in NAMES:
        if _warning_key(kind) not in state.warnings:
            continue
        if kind in STEPWISE:
            ask_for_steps(state, kind, tracking.skipped[kind], tracking.step)
        else:
            ask_for(state, kind)
        _withdraw_warning(state, kind)
    tracking.server = None
    tracking.error = None
    # An upload that is under way would move its backlog past what was just put back.
    tracking.leases.pop("uploads", None)
    ask_for_check(state, now)


def forget_uploads(state: JobState) -> None:
    """Drops all that is known of a run's artifacts, as another run takes its place."""
    state.tracking.backlogs = {}
    state.tracking.reported_at = None
    # What is being uploaded goes to the old run, and must not count.
    state.tracking.leases.pop("uploads", None)
    for kind in NAMES:
        _withdraw_warning(state, kind)


def refusals(state: JobState) -> list[str]:
    """Returns the job's warnings about artifacts that were left out."""
    keys = [*map(_warning_key, NAMES), OF_OLD_HISTOGRAMS]
    return [state.warnings[key] for key in keys if key in state.warnings]


def was_never_reported(state: JobState) -> bool:
    """Says whether the run has no report, and none is owed or was left out."""
    tracking = state.tracking
    return tracking.reported_at is None and "report" not in {*tracking.backlogs, *tracking.skipped}


def lacks_model(state: JobState) -> bool:
    """Says whether the job's model was to be logged, and was left out."""
    return _warning_key("model") in state.warnings


def _move_past(state: JobState, upload: Upload) -> None:
    tracking = state.tracking
    backlog = tracking.backlogs.get(upload.kind)
    if backlog is None:
        return
    backlog.first = max(backlog.first, upload.number + 1)
    if backlog.first > backlog.last:
        del tracking.backlogs[upload.kind]
        if upload.kind == "model":
            tracking.checks_asked += 1  # The run's status has waited for it.


def _withdraw_warning(state: JobState, kind: Artifact) -> None:
    state.tracking.skipped.pop(kind, None)
    if state.warnings.pop(_warning_key(kind), None):
        state.tracking.checks_asked += 1


def _warning_key(kind: Artifact) -> str:
    return f"{kind}_not_logged"
