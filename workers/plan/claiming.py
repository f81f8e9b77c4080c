"""The transitions by which a worker claims a unit, keeps it, or lets it go without a result.

Each claim has a fence, a random id that its worker shows in every later transition of the unit.
So a worker that was given up for dead can change nothing once another has claimed its unit.
"""

from rollq.workers.plan.control import holds_optimiser, move_on, note_outage, release_optimiser
from rollq.workers.plan.failures.failing import Failure, lose_worker
from rollq.workers.plan.failures.voting import ABSTAINS, cast, votes_in
from rollq.workers.plan.leases import DEFAULT_LEASE_SECONDS, Lease, is_free
from rollq.workers.plan.planner import claimed, openings, samplings_wanted, version_of
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Lane, Unit

# A unit that has waited this long has found no idle worker.
UNWANTED_SECONDS = 0.5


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
    entry = state.units.get(unit)
    if not entry or entry.output or not _is_open_to(state, unit, worker):
        return False
    if entry.lease:
        if not is_free(entry.lease, now):
            entry.lease.has_lapsed = False  # Its worker is back.
            return False
        lose_worker(state, now, unit, entry.lease.fence)
        if state.has_ended:
            return False
    expires = now + lease_seconds
    entry.lease = Lease(worker=worker, fence=fence, expires=expires, seconds=lease_seconds)
    # The job's time in the queue counts for no unit.
    entry.wait_seconds = now - max(entry.ready_at, state.running_since)
    return True


def find_alike(state: JobState, now: float, like: Unit, worker: str) -> Unit | None:
    """Returns a unit of that stage, kind and version that no idle worker has taken, if any.

    It is for an engine with room to spare.
    """
    for kind, step in samplings_wanted(state):
        same_version = version_of(state, like._replace(step=step)) == version_of(state, like)
        if kind != like.kind or not same_version:
            continue
        unit = state.units.first_waiting(Lane.of_step(like.stage, step, kind))
        if unit and _is_open_to(state, unit, worker):
            waited = now - state.units[unit].ready_at
            if waited >= UNWANTED_SECONDS:
                return unit
    return None


def renew(state: JobState, now: float, unit: Unit, fence: str) -> bool:
    """Renews the lease of a claim, and returns whether the claim is still valid."""
    entry = claimed(state, unit, fence)
    if not entry or not entry.lease:
        return False
    entry.lease.expires = now + entry.lease.seconds
    return True


def notice_lapses(state: JobState, now: float) -> None:
    """Offers to other workers whatever has a lease that has run out. One worker does so each tick.

    Its own worker keeps it until another has taken it.
    """
    if state.holder:
        state.holder.has_lapsed = is_free(state.holder, now)
    for unit in state.units.lapsed(now):
        entry = state.units.get(unit)
        if entry and entry.lease:
            entry.lease.has_lapsed = is_free(entry.lease, now)
    move_on(state, now)


def hand_back(
    state: JobState, now: float, unit: Unit, fence: str, outage: str | None = None
) -> None:
    """Ends an attempt that was not the unit's fault, and so does not count."""
    entry = claimed(state, unit, fence)
    if not entry or not entry.lease:
        return
    worker = entry.lease.worker
    entry.lease = None
    if outage:
        note_outage(state, now, worker, outage)
        if state.served_as(unit.stage) == "update":
            # The holder may be the only worker that is cut off.
            release_optimiser(state, now, worker)
    move_on(state, now)


def abstain(state: JobState, now: float, unit: Unit, fence: str, failure: Failure) -> None:
    """Hands back a unit that this worker cannot try, so that no failure waits for its opinion."""
    is_awaited = bool(votes_in(state, unit.stage))
    if is_awaited and claimed(state, unit, fence):
        cast(state, failure._replace(kind=ABSTAINS).as_vote(unit))
    hand_back(state, now, unit, fence, outage=failure.cause)


def _is_open_to(state: JobState, unit: Unit, worker: str) -> bool:
    is_holder = holds_optimiser(state, worker)
    return any(
        opening.lane.has(unit) and (is_holder or not opening.holder_only)
        for opening in openings(state)
    )
