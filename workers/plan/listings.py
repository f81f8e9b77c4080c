"""The summary of a job that every worker reads at every tick, in place of its whole state."""

from pydantic import BaseModel

from rollq.schemas.job import Stage
from rollq.schemas.plans import Plan, served_as
from rollq.workers.plan.outbox.tracking import is_held_up
from rollq.workers.plan.planner import Opening, openings
from rollq.workers.plan.state import ACTIVE_STATES, JobState, State
from rollq.workers.plan.units import Unit


class Listing(BaseModel):
    """What a worker needs of a job to choose its work. Its size does not depend on the job's."""

    id: str
    state: State
    priority: int
    submitted_at: float
    running_since: float
    progressed_at: float
    requires: dict[Stage, list[str]]
    plan: Plan = "separate"
    # The job that it starts from, until it has its copy, and whether that has yet to get there.
    source_id: str | None = None
    awaits_source: bool = False
    holder: str | None
    wants_holder: bool
    yielding: bool
    openings: list[Opening]
    # The units that have failed and want another worker's try, with the workers that failed.
    failed: list[tuple[Unit, str]]
    # It only grows, unless the ledger has gone back.
    progress: tuple[int, int, int]
    published_step: int
    is_archived: bool
    is_logged: bool
    has_logging_error: bool
    is_logging_held_up: bool

    def served_as(self, stage: Stage) -> Stage:
        """Returns the stage that a worker must serve to run the job's units of this stage."""
        return served_as(self.plan, stage)

    @property
    def is_active(self) -> bool:
        """Whether the job is queued or running."""
        return self.state in ACTIVE_STATES


def listing_of(state: JobState) -> Listing:
    holder = state.holder
    can_start = state.is_active and not state.awaits_source
    return Listing(
        id=state.id,
        state=state.state,
        priority=state.priority,
        submitted_at=state.submitted_at,
        running_since=state.running_since,
        progressed_at=state.progressed_at,
        requires=state.requires,
        plan=state.plan,
        source_id=state.origin.job_id if state.origin and state.lacks_model else None,
        awaits_source=state.awaits_source,
        holder=holder.worker if holder else None,
        wants_holder=can_start and (holder is None or holder.has_lapsed),
        yielding=state.yielding,
        openings=openings(state),
        failed=[(vote.unit, vote.worker) for vote in state.votes],
        progress=(state.restores, state.step, state.published_step),
        published_step=state.published_step,
        is_archived=state.archived_step >= state.published_step,
        is_logged=state.is_logged,
        has_logging_error=state.tracking.has_error,
        is_logging_held_up=is_held_up(state),
    )
