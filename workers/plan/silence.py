"""Keeps a job's leases from running out while no worker can reach the ledger."""

from rollq.workers.plan.leases import DEFAULT_LEASE_SECONDS, Lease, tick_seconds
from rollq.workers.plan.state import JobState

# Some worker looks at a running job at every tick, so a gap longer than this is silence.
SILENCE_TICKS = 3


def allow_for_silence(state: JobState, now: float) -> None:
    """Extends the job's leases by any time in which no worker got through, and none could renew."""
    unseen_seconds = now - state.seen_at
    for lease in _leases(state):
        silence = unseen_seconds - SILENCE_TICKS * tick_seconds(lease.seconds)
        if silence > 0:
            lease.expires = min(lease.expires + silence, now + lease.seconds)
    mark_seen(state, now)


def mark_seen(state: JobState, now: float) -> None:
    """Notes that a worker has got through to the job.

    It does so once in a tick of the job's shortest lease, or else every look would be a write.
    """
    shortest = min((lease.seconds for lease in _leases(state)), default=DEFAULT_LEASE_SECONDS)
    if now - state.seen_at >= tick_seconds(shortest):
        state.seen_at = now


def _leases(state: JobState) -> list[Lease]:
    leases = [state.holder, *(entry.lease for entry in state.units.values())]
    return [lease for lease in leases if lease]
