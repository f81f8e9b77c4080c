"""The transitions of a job's outbox: who logs the job to MLflow, and how far that has got.

Each edits the state in place, with no I/O, and is safe to repeat. Every `mark_…` also renews the
worker's lease on the outbox. If the worker has lost the lease, it does nothing and returns False.
"""

from rollq.workers.plan.leases import Lease, is_free
from rollq.workers.plan.state import JobState

# A turn may come this share of its interval after the last, as the workers' timers are not exact.
EARLIEST_TURN = 0.9


def take_lease(
    state: JobState, now: float, worker: str, lease_seconds: float, *, force: bool = False
) -> bool:
    """Gives the worker the lease on the outbox if there is something to log, and says if it did.

    With `force` it takes the lease even from a worker whose time has not run out.
    """
    if state.is_logged:
        return False
    if not (force or is_free(state.tracking.lease, now) or _has_lease(state, worker)):
        return False
    state.tracking.lease = Lease(worker=worker, expires=now + lease_seconds, seconds=lease_seconds)
    return True


def renew_lease(state: JobState, now: float, worker: str) -> bool:
    """Extends the worker's lease, even one that has run out, unless another worker has taken it."""
    lease = state.tracking.lease
    if lease is None or lease.worker != worker:
        return False
    lease.expires = now + lease.seconds
    return True


def release_lease(state: JobState, now: float, worker: str, error: str | None) -> bool:
    """Ends the worker's turn with the error that stopped it, if any, and says if it had a turn."""
    if not _has_lease(state, worker):
        return False
    state.tracking.lease = None
    state.tracking.error = error
    return True


def mark_run_started(
    state: JobState, now: float, worker: str, experiment_id: str, run_id: str
) -> bool:
    """Records which MLflow run is the job's."""
    if not renew_lease(state, now, worker):
        return False
    state.tracking.experiment_id = experiment_id
    state.tracking.run_id = run_id
    return True


def mark_step_logged(state: JobState, now: float, worker: str, step: int) -> bool:
    """Records that MLflow has every step up to this one."""
    if not renew_lease(state, now, worker):
        return False
    state.tracking.step = step
    return True


def mark_evaluation_logged(state: JobState, now: float, worker: str, step: int) -> bool:
    """Records that MLflow has every evaluation up to that of this step."""
    if not renew_lease(state, now, worker):
        return False
    state.tracking.evaluated_step = step
    return True


def mark_state_logged(state: JobState, now: float, worker: str, changes: int) -> bool:
    """Records that MLflow shows the job's state as it was after that many changes."""
    if not renew_lease(state, now, worker):
        return False
    state.tracking.changes = changes
    return True


def warn(state: JobState, now: float, kind: str, text: str) -> None:
    """Gives the job a warning about its logging, in place of any earlier one of that kind."""
    state.warnings[kind] = text


def take_usage_turn(state: JobState, now: float, interval_seconds: float) -> float | None:
    """Gives one worker in each interval the turn to log the system metrics.

    Returns the time at which to log them, or None if this interval's turn is taken.
    """
    if now - state.tracking.usage_logged_at < EARLIEST_TURN * interval_seconds:
        return None
    state.tracking.usage_logged_at = now
    return now


def _has_lease(state: JobState, worker: str) -> bool:
    lease = state.tracking.lease
    return lease is not None and lease.worker == worker
