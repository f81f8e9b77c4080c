"""The transitions of a job's webhook. Its notices follow from the job's state and warnings."""

from rollq.workers.plan.control import note
from rollq.workers.plan.outbox.tracking import Notice, Retries, stop_of
from rollq.workers.plan.outbox.turns import Patience, after_failure
from rollq.workers.plan.outbox.uploads import ask_for_check
from rollq.workers.plan.state import JobState

MAX_MESSAGE_LENGTH = 2000
FAILURE_WARNING = "webhook_failed"


def collect(state: JobState, now: float) -> None:
    """Adds a notice for each new warning, and one if the job has stopped since the last look."""
    webhook = state.tracking.webhook
    assert webhook

    def add(key: str, event: str, message: str | None) -> None:
        shortened = message[:MAX_MESSAGE_LENGTH] if message else None
        notice = Notice(id=f"{state.id}/{key}", event=event, message=shortened, step=state.step)
        webhook.unsent.append(notice)

    for kind, warning in state.warnings.items():
        if kind not in webhook.warnings and kind != FAILURE_WARNING:
            add(f"warning/{kind}", "warning", warning)
    webhook.warnings = list(state.warnings)
    stop = stop_of(state)
    if stop and stop != webhook.stop:
        add(f"{state.state}/{state.changes}", state.state, state.error or state.stopped)
    webhook.stop = stop


def mark_sent(state: JobState, now: float, notice_id: str) -> None:
    """Drops a notice from those that are still to be sent."""
    webhook = state.tracking.webhook
    assert webhook
    webhook.unsent = [notice for notice in webhook.unsent if notice.id != notice_id]
    webhook.retries = Retries()


def mark_refused(state: JobState, now: float, notice_id: str, error: str) -> None:
    """Gives up on a notice, with a warning."""
    mark_sent(state, now, notice_id)
    warning = f"A notification was not sent: {error}"
    if state.warnings.get(FAILURE_WARNING) != warning:
        state.warnings[FAILURE_WARNING] = warning
        note(state, now, f"Warning: {warning}")
        ask_for_check(state, now)
    collect(state, now)


def mark_failed(state: JobState, now: float, error: str, patience: Patience) -> None:
    """Has the unsent notices tried again later, or gives up on them once the tries are used up."""
    webhook = state.tracking.webhook
    assert webhook
    webhook.retries = after_failure(webhook.retries, now, error, patience)
    if webhook.retries.failures >= patience.tries:
        for notice in list(webhook.unsent):
            mark_refused(state, now, notice.id, error)
