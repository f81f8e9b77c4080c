"""The transitions that decide which units need a message, to wake a worker for them.

Whether a message is lost depends on its queue, which a transition cannot look at. So `dispatch`
only names the messages that are overdue, and its caller gives the lost ones to `dispatch_again`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rollq.workers.plan.control import move_on
from rollq.workers.plan.leases import is_free
from rollq.workers.plan.planner import ready_units
from rollq.workers.plan.silence import allow_for_silence
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Unit


class Overdue(NamedTuple):
    """A message that was sent a while ago, and whose unit no worker has claimed."""

    unit: Unit
    dispatched_at: float
    age_seconds: float


class Dispatch(NamedTuple):
    """The outcome of a look at a job's messages."""

    # The job as the transition left it, from which the caller tells each unit's queue.
    state: JobState
    # The units for which the caller must send a message.
    due: list[Unit]
    overdue: list[Overdue]


def dispatch(state: JobState, now: float, overdue_seconds: float) -> Dispatch:
    """Marks as dispatched the units that are new or whose worker is lost, and returns them."""
    due: list[Unit] = []
    overdue: list[Overdue] = []
    if state.holder is None:
        return Dispatch(state, due, overdue)
    allow_for_silence(state, now)
    move_on(state, now)
    for unit in _unclaimed_units(state, now):
        entry = state.units[unit]
        sent_at = entry.dispatched_at
        # A message from before the lease ran out is the one that the lost worker took.
        if sent_at is None or (entry.lease and sent_at < entry.lease.expires):
            entry.dispatched_at = now
            due.append(unit)
        elif now - sent_at >= overdue_seconds:
            overdue.append(Overdue(unit, sent_at, now - sent_at))
    return Dispatch(state, due, overdue)


def dispatch_again(state: JobState, now: float, lost: Sequence[Overdue]) -> Dispatch:
    """Marks as dispatched the units whose messages are lost, and returns them.

    It passes over a unit that another worker has claimed or dispatched in the meantime.
    """
    lost_messages = {(message.unit, message.dispatched_at) for message in lost}
    due = []
    for unit in _unclaimed_units(state, now):
        entry = state.units[unit]
        if (unit, entry.dispatched_at) in lost_messages:
            entry.dispatched_at = now
            due.append(unit)
    return Dispatch(state, due, overdue=[])


def _unclaimed_units(state: JobState, now: float) -> list[Unit]:
    return [unit for unit in ready_units(state) if is_free(state.units[unit].lease, now)]
