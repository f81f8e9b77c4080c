"""The part of a job's state that says how far its outbox has got."""

from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from rollq.workers.plan.leases import Lease

if TYPE_CHECKING:
    from rollq.workers.plan.state import JobState

Lane = Literal["points", "uploads", "notices"]
MLFLOW_LANES: tuple[Lane, ...] = ("points", "uploads")
Artifact = Literal["job_file", "report", "card", "timeline", "evaluation", "model", "tables"]
# The least time between two uploads of a running job's report. Other artifacts go in between.
REPORT_SECONDS = 10.0


class Retries(BaseModel):
    """How often in a row something has failed, why it last did, and when it is tried again."""

    failures: int = 0
    error: str | None = None
    due_at: float = 0.0


class Backlog(BaseModel):
    """The artifacts of one kind that are still to be uploaded.

    They are numbered by their steps. For a kind that has only one file, the numbers count how often
    that was asked for.
    """

    first: int
    last: int
    retries: Retries = Retries()


class Notice(BaseModel):
    """A message for a job's webhook."""

    # The same if the message is sent twice.
    id: str
    event: str
    message: str | None
    step: int


class Webhook(BaseModel):
    """What a job's webhook has been told, and what it is still to be told."""

    url_env: str
    # The job's latest stop and the kinds of its warnings, as far as they have had a notice.
    stop: str | None = None
    warnings: list[str] = []
    unsent: list[Notice] = []
    retries: Retries = Retries()


class Tracking(BaseModel):
    """How far MLflow and the webhook have got with a job. All beyond that is its outbox."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    step: int = 0
    evaluated_step: int = -1
    changes: int = 0
    # How often the run had to be looked at although the job had not changed, and how often it was.
    checks_asked: int = 0
    checks_done: int = 0
    experiment_id: str | None = None
    run_id: str | None = None
    # The MLflow that has the run, or else the one that was last tried. It has no password.
    server: str | None = None
    # Why the latest turn at the points failed.
    error: str | None = None
    backlogs: dict[Artifact, Backlog] = {}
    # For each kind, the first artifact that was left out.
    skipped: dict[Artifact, int] = {}
    # When the run's report was last uploaded. None if it has none.
    reported_at: float | None = None
    webhook: Webhook | None = None
    leases: dict[Lane, Lease] = {}
    # When a reading of the workers' system metrics was last logged.
    usage_logged_at: float = Field(0.0, alias="sampled_at")

    @model_validator(mode="before")
    @classmethod
    def _without_histograms(cls, fields: Any) -> Any:
        """Drops the pictures that an earlier release still owed. The report has taken their place.

        The check that this asks for finds that the run has no report.
        """
        for name in ("backlogs", "skipped"):
            if isinstance(fields, dict) and "histograms" in fields.get(name, ()):
                others = {kind: one for kind, one in fields[name].items() if kind != "histograms"}
                fields = fields | {name: others, "checks_asked": fields.get("checks_asked", 0) + 1}
        return fields

    @property
    def has_error(self) -> bool:
        """Whether MLflow or the webhook was not reached, so that any worker should try."""
        return bool(self.error or (self.webhook and self.webhook.retries.error))


def lanes_with_work(state: "JobState") -> list[Lane]:
    """Returns the lanes by which something of the job is still to leave."""
    has_work: dict[Lane, bool] = {
        "notices": _has_notices(state),
        "points": _has_points(state),
        "uploads": bool(state.tracking.backlogs),
    }
    return [lane for lane, is_due in has_work.items() if is_due]


def due_uploads(state: "JobState", now: float) -> dict[Artifact, Backlog]:
    """Returns the backlogs that wait neither for another try, nor for the report's next turn."""
    tracking = state.tracking
    due = {kind: one for kind, one in tracking.backlogs.items() if one.retries.due_at <= now}
    is_fresh = tracking.reported_at is not None and now < tracking.reported_at + REPORT_SECONDS
    if is_fresh and state.state == "running":
        due.pop("report", None)
    return due


def is_held_up(state: "JobState") -> bool:
    """Says whether what is left in the outbox only waits for MLflow or the webhook to answer."""
    tracking = state.tracking
    return bool(tracking.error) or (tracking.has_error and lanes_with_work(state) == ["notices"])


def stop_of(state: "JobState") -> str | None:
    """Names the way in which a job has stopped, unless it is active or still saving its work."""
    return None if state.is_active or state.holder else f"{state.state}@{state.step}"


def _has_points(state: "JobState") -> bool:
    """Says whether the run lacks metrics, tags or its status. A job that never started has none."""
    tracking = state.tracking
    if state.runtime is None:
        return False
    return (
        tracking.step < state.published_step
        or tracking.evaluated_step < state.evaluated_step
        or tracking.changes != state.changes
        or tracking.checks_done != tracking.checks_asked
        or tracking.error is not None
    )


def _has_notices(state: "JobState") -> bool:
    webhook = state.tracking.webhook
    if webhook is None:
        return False
    has_new_warning = not state.warnings.keys() <= set(webhook.warnings)
    return bool(webhook.unsent) or has_new_warning or webhook.stop != stop_of(state)
