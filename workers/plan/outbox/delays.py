"""Says what holds up a job's outbox at present."""

from rollq.workers.plan.outbox.uploads import NAMES
from rollq.workers.plan.state import JobState


def delays(state: JobState) -> list[str]:
    """Returns a warning for each thing that has failed and is still to be tried again."""
    tracking = state.tracking
    warnings = [
        f"{NAMES[kind]} is not in MLflow yet, and is tried again: {backlog.retries.error}"
        for kind, backlog in tracking.backlogs.items()
        if backlog.retries.error
    ]
    if tracking.webhook and tracking.webhook.retries.error:
        error = tracking.webhook.retries.error
        warnings.append(f"A notification is not sent yet, and is tried again: {error}")
    if tracking.error:
        warnings.append(
            f"MLflow is behind: {tracking.error} Check MLFLOW_TRACKING_URI and the server. If no "
            f"worker is left when it answers again, `rollq sync {state.id}` logs the rest."
        )
    return warnings
