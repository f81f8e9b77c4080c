"""The transitions by which a worker claims a unit, keeps it, or lets it go without a result.

Each claim has a fence, a random id that its worker shows in every later transition of the unit.
So a worker that was given up for dead can change nothing once another has claimed its unit.
"""

from rollq.workers.plan.control import (
    end,
    holds_optimiser,
    move_on,
    note,
    note_outage,
    pause_for,
    release_optimiser,
)
from rollq.workers.plan.leases import DEFAULT_LEASE_SECONDS, Lease, is_free
from rollq.workers.plan.planner import needs_unpublished, ready_units, version_of
from rollq.workers.plan.silence import allow_for_silence, mark_seen
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Unit, UnitState

# A unit that has waited this long has found no idle worker.
UNWANTED_SECONDS = 0.5


def claimed(state: JobState, unit: Unit, fence: str) -> UnitState | None:
    """Returns the unit's entry if its claim has this fence.

    A fence stays valid, even past its lease, until another claim replaces it.
    """
    entry = state.units.get(unit)
    if entry and entry.lease and entry.lease.fence == fence:
        return entry
    return None


def claim(
    state: JobState,
    now: float,
    unit: Unit,
    worker: str,
    fence: str,
    lease_seconds: float = DEFAULT_LEASE_SECONDS,
) -> bool:
    """Leases the unit to the worker if it is ready and free, and returns whether it did."""
    if claimed(state, unit, fence):
        return True
    if unit not in ready_units(state):
        return False
    allow_for_silence(state, now)
    entry = state.units[unit]
    if not is_free(entry.lease, now):
        return False
    is_for_holder = unit.stage == "update" or needs_unpublished(state, unit)
    if is_for_holder and not holds_optimiser(state, worker):
        return False
    if entry.lease:
        cause = "its worker died. If it was killed for memory, lower the micro-batch sizes."
        give_up(state, now, unit, entry.lease.fence, cause, retry=True)
        if state.has_ended:
            return False
    expires = now + lease_seconds
    entry.lease = Lease(worker=worker, fence=fence, expires=expires, seconds=lease_seconds)
    entry.wait_seconds = now - entry.ready_at
    mark_seen(state, now)
    return True


def claim_alike(
    state: JobState,
    now: float,
    like: Unit,
    worker: str,
    fence: str,
    lease_seconds: float = DEFAULT_LEASE_SECONDS,
) -> Unit | None:
    """Claims one more unit of that stage, kind and version, for an engine with room to spare."""
    for unit in ready_units(state):
        if claimed(state, unit, fence):
            return unit
        is_candidate = _are_alike(state, unit, like) and _is_unwanted(state.units[unit], now)
        if is_candidate and claim(state, now, unit, worker, fence, lease_seconds):
            return unit
    return None


def renew(state: JobState, now: float, unit: Unit, fence: str) -> bool:
    """Renews the lease of a claim, and returns whether the claim is still valid."""
    allow_for_silence(state, now)
    entry = claimed(state, unit, fence)
    if not entry or not entry.lease:
        return False
    entry.lease.expires = now + entry.lease.seconds
    return True


def give_up(
    state: JobState, now: float, unit: Unit, fence: str, cause: str, *, retry: bool, trace: str = ""
) -> None:
    """Ends an attempt that failed, and with it the job, unless another attempt might succeed."""
    entry = claimed(state, unit, fence)
    if not entry or not entry.lease:
        return
    if retry:
        note(state, now, f"{unit.key} failed on {entry.lease.worker}: {cause}\n{trace}".strip())
    entry.lease = None
    entry.dispatched_at = None
    entry.retries += 1
    if not retry or entry.retries >= state.unit.attempts:
        attempts = f" after {entry.retries} attempts" if retry else ""
        end(state, now, "failed", f"{_subject(unit)} stopped in {unit.stage}{attempts}: {cause}")
    move_on(state, now)


def pause_at(state: JobState, now: float, unit: Unit, fence: str, cause: str) -> None:
    """Ends an attempt that met trouble which the user must see to, and pauses the job."""
    if claimed(state, unit, fence):
        pause_for(state, now, cause)


def hand_back(
    state: JobState, now: float, unit: Unit, fence: str, outage: str | None = None
) -> None:
    """Ends an attempt that was not the unit's fault, and so does not count."""
    entry = claimed(state, unit, fence)
    if not entry or not entry.lease:
        return
    worker = entry.lease.worker
    entry.lease = None
    entry.dispatched_at = None
    if outage:
        # So that it is dispatched again only after the wait for a lost message.
        entry.dispatched_at = now
        note_outage(state, now, worker, outage)
        if unit.stage == "update":
            # The holder may be the only worker that is cut off.
            release_optimiser(state, now, worker)
    move_on(state, now)


def _are_alike(state: JobState, unit: Unit, other: Unit) -> bool:
    return (
        unit.stage == other.stage
        and unit.kind == other.kind
        and version_of(state, unit) == version_of(state, other)
    )


def _is_unwanted(entry: UnitState, now: float) -> bool:
    """Returns whether a unit is unclaimed, and no idle worker can be about to take its message."""
    if entry.lease:
        return False
    return entry.dispatched_at is None or now - entry.dispatched_at >= UNWANTED_SECONDS


def _subject(unit: Unit) -> str:
    """Returns what the unit is a part of, in the words with which an error begins."""
    if unit.kind == "train":
        return f"Step {unit.step}"
    if unit.kind == "eval":
        return f"The evaluation of step {unit.step}"
    return f"The {unit.kind} of step {unit.step}"
