"""When a lease runs out."""

from rollq.workers.plan.state import JobState, Lease

LEASE_SECONDS = 10.0
# Of a unit's lease. Each is a write of the job's whole document.
RENEW_SECONDS = 2.5
# Some worker looks at a running job once a second.
SILENCE_SECONDS = 3.0


def is_free(lease: Lease | None, now: float) -> bool:
    return lease is None or lease.expires <= now


def allow_for_silence(state: JobState, now: float) -> None:
    """Stops the clock for any time in which no worker got through, as then none could renew."""
    silence = now - state.seen_at - SILENCE_SECONDS
    if silence > 0:
        for lease in filter(None, [state.holder, *(unit.lease for unit in state.units.values())]):
            lease.expires = min(lease.expires + silence, now + LEASE_SECONDS)
    # Not on every look, as each would then be a write.
    if now - state.seen_at >= 1:
        state.seen_at = now
