"""The transitions by which processes take turns at a lane of a job's outbox, and try again."""

from collections.abc import Callable
from typing import NamedTuple

from rollq.workers.plan.leases import Lease, is_free
from rollq.workers.plan.outbox.tracking import Lane, Retries, due_uploads, lanes_with_work
from rollq.workers.plan.state import JobState

# A turn may come this share of its interval after the last, as the workers' timers are not exact.
EARLIEST_TURN = 0.9


class Patience(NamedTuple):
    """How often an upload or a notice is tried. Each wait is twice the one before."""

    tries: int
    first_wait_seconds: float


def take_lease(state: JobState, now: float, lane: Lane, worker: str, seconds: float) -> bool:
    """Gives the worker the lease on a lane if that has something due, and says if it did."""
    leases = state.tracking.leases
    if not _is_due(state, now, lane):
        return False
    if not (is_free(leases.get(lane), now) or _has_lease(state, lane, worker)):
        return False
    leases[lane] = Lease(worker=worker, expires=now + seconds, seconds=seconds)
    return True


def renew_lease(state: JobState, now: float, lane: Lane, worker: str) -> bool:
    """Extends the worker's lease, even one that has run out, unless another worker has taken it."""
    if not _has_lease(state, lane, worker):
        return False
    lease = state.tracking.leases[lane]
    lease.expires = now + lease.seconds
    return True


def with_lease(
    state: JobState, now: float, lane: Lane, worker: str, mark: Callable[[JobState, float], None]
) -> bool:
    """Renews the worker's lease and applies `mark`, or returns False if the lease is lost."""
    if not renew_lease(state, now, lane, worker):
        return False
    mark(state, now)
    return True


def release_lease(state: JobState, now: float, lane: Lane, worker: str) -> None:
    """Ends the worker's turn, if it still has it."""
    if _has_lease(state, lane, worker):
        del state.tracking.leases[lane]


def end_turns(state: JobState, now: float) -> None:
    """Frees every lane, for a process that knows that no other is left."""
    state.tracking.leases = {}


def is_in_a_turn(state: JobState, now: float) -> bool:
    """Says whether any process is at work on the job's outbox."""
    return any(not is_free(lease, now) for lease in state.tracking.leases.values())


def after_failure(retries: Retries, now: float, error: str, patience: Patience) -> Retries:
    """Counts one more failure, and sets the time of the next try."""
    failures = retries.failures + 1
    wait = patience.first_wait_seconds * 2**retries.failures if failures < patience.tries else 0
    return Retries(failures=failures, error=error, due_at=now + wait)


def end_waits(state: JobState, now: float) -> None:
    """Makes all that waits for another try due at once."""
    for retries in all_retries(state):
        retries.due_at = 0.0


def all_retries(state: JobState) -> list[Retries]:
    """Lists the retries of each backlog, and of the webhook."""
    webhook = state.tracking.webhook
    of_backlogs = [backlog.retries for backlog in state.tracking.backlogs.values()]
    return [*of_backlogs, webhook.retries] if webhook else of_backlogs


def take_usage_turn(state: JobState, now: float, interval_seconds: float) -> float | None:
    """Gives one worker in each interval the turn to log the system metrics.

    Returns the time at which to log them, or None if this interval's turn is taken.
    """
    if now - state.tracking.usage_logged_at < EARLIEST_TURN * interval_seconds:
        return None
    state.tracking.usage_logged_at = now
    return now


def _is_due(state: JobState, now: float, lane: Lane) -> bool:
    tracking = state.tracking
    if lane not in lanes_with_work(state):
        return False
    if lane == "uploads":
        # While MLflow is away, no artifact uses up its tries.
        return bool(due_uploads(state, now)) and not tracking.error
    if lane == "notices" and tracking.webhook:
        return tracking.webhook.retries.due_at <= now
    return True


def _has_lease(state: JobState, lane: Lane, worker: str) -> bool:
    lease = state.tracking.leases.get(lane)
    return lease is not None and lease.worker == worker
