"""Logs a job's metrics, tags and status to its MLflow run. It never touches an artifact."""

import contextlib

from rollq.schemas.errors import RollqError
from rollq.schemas.job import Job
from rollq.workers.ledger.ledger import UnknownJob
from rollq.workers.plan.outbox import points
from rollq.workers.plan.state import JobState
from rollq.workers.tracking.mlflow_errors import in_own_words
from rollq.workers.tracking.mlflow_run import MlflowRun
from rollq.workers.tracking.mlflow_setup import server_name
from rollq.workers.tracking.turn import LeaseLost, Turn

# After this many steps of one job, the other jobs get their turn.
STEPS_A_TURN = 50


def log_points(turn: Turn) -> None:
    """Logs what is new of the job, and records in its state what stopped that, if anything."""
    server = server_name(turn.settings)
    try:
        # Only what the store has, so that MLflow never shows a step that is lost with Redis.
        state = turn.archive()
        _log(turn, state)
    except (LeaseLost, UnknownJob):
        raise
    except Exception as error:
        turn.mark(points.mark_error, server, in_own_words(error))
        with contextlib.suppress(RollqError, OSError):
            turn.archive()  # So that the store's copy says why, once this process has gone.
        raise
    if state.tracking.error:
        turn.mark(points.mark_error, server, None)


def _log(turn: Turn, state: JobState) -> None:
    """Logs the new steps, then the evaluations, the warnings and the state."""
    job_store = turn.job_store
    tracking = state.tracking
    job = job_store.read_job(state)
    run = MlflowRun.find_or_start(turn.settings, state, job)
    server = server_name(turn.settings)
    if (tracking.server, tracking.run_id) != (server, run.run_id):
        turn.mark(points.mark_run, server, run.experiment_id, run.run_id)
        state = turn.archive()
        tracking = state.tracking
    last_step = min(tracking.step + STEPS_A_TURN, state.published_step)
    for step in range(tracking.step + 1, last_step + 1):
        run.log_metrics(job_store.read_record(state, step))
        turn.mark(points.mark_step, step)
    for evaluation in job_store.read_evaluations(state, after=tracking.evaluated_step):
        run.log_metrics(evaluation)
        turn.mark(points.mark_evaluation, evaluation.step)
    if state.sweep:
        run.log_standing(state)
    run.log_warnings(state.warnings)
    # A run must not look finished while points are still to come.
    if state.is_active or last_step == state.published_step:
        _log_state(turn, run, state, job)


def _log_state(turn: Turn, run: MlflowRun, state: JobState, job: Job) -> None:
    """Logs the job's state. The status FINISHED waits for the model, which users then load."""
    tracking = state.tracking
    has_changed = tracking.changes != state.changes
    if not has_changed and tracking.checks_done == tracking.checks_asked:
        return
    has_model = state.state == "succeeded" and job.mlflow.wants_model
    run.log_state(state)
    _link_to_source(turn, run, state)
    if not (has_model and (has_changed or "model" in tracking.backlogs)):
        run.log_status(state)
    turn.mark(points.mark_state, state.changes, tracking.checks_asked, model=has_model)


def _link_to_source(turn: Turn, run: MlflowRun, state: JobState) -> None:
    """Makes the run a child of that of the job that it starts from, once that has a run."""
    if state.origin is None:
        return
    # That job may have been removed since.
    with contextlib.suppress(RollqError):
        run_id = turn.job_store.beside(state.origin.job_id).read_state().tracking.run_id
        if run_id:
            run.log_parent_run(run_id)
