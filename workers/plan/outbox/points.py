"""The transitions that record what a job's MLflow run has of its metrics, tags and status.

Each also asks for the artifacts that go with what it records.
"""

from rollq.workers.plan.control import note
from rollq.workers.plan.outbox.uploads import (
    ask_for,
    ask_for_steps,
    forget_uploads,
    was_never_reported,
)
from rollq.workers.plan.state import JobState

# How many steps the timeline shows, and how often it is drawn again.
TIMELINE_STEPS = 10


def mark_run(state: JobState, now: float, server: str, experiment_id: str, run_id: str) -> None:
    """Records which run is the job's. One that replaces another is owed the whole history."""
    tracking = state.tracking
    if tracking.run_id not in (None, run_id):
        note(state, now, f"MLflow's run {tracking.run_id} is gone. {run_id} is filled instead.")
        tracking.step = state.first_step
        tracking.evaluated_step = -1
        tracking.changes = 0
        forget_uploads(state)
    tracking.server = server
    tracking.experiment_id = experiment_id
    tracking.run_id = run_id


def mark_step(state: JobState, now: float, step: int) -> None:
    """Records that MLflow has the metrics of every step up to this one."""
    tracking = state.tracking
    if step <= tracking.step:
        return
    ask_for(state, "report")
    ask_for_steps(state, "tables", tracking.step + 1, step)
    if step // TIMELINE_STEPS > tracking.step // TIMELINE_STEPS:
        ask_for(state, "timeline")
    tracking.step = step


def mark_evaluation(state: JobState, now: float, step: int) -> None:
    """Records that MLflow has the metrics of every evaluation up to that of this step."""
    if step > state.tracking.evaluated_step:
        ask_for(state, "report")
        ask_for(state, "evaluation")
        state.tracking.evaluated_step = step


def mark_state(state: JobState, now: float, changes: int, checks: int, *, model: bool) -> None:
    """Records that MLflow shows the job's state as it was after that many changes and checks."""
    tracking = state.tracking
    # A run of an earlier release gets its report at the first check, as by `rollq sync`.
    if changes != tracking.changes or was_never_reported(state):
        ask_for(state, "report")
        ask_for(state, "card")
    if changes != tracking.changes:
        ask_for(state, "job_file")
        if not state.is_active:
            ask_for(state, "timeline")
        if model:
            ask_for(state, "model")
    tracking.changes = changes
    tracking.checks_done = checks


def mark_error(state: JobState, now: float, server: str, error: str | None) -> None:
    """Records what stopped the latest turn, or that nothing did."""
    state.tracking.error = error
    if state.tracking.run_id is None:
        state.tracking.server = server
