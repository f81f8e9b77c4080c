"""A process's turn at one lane of a job's outbox."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from rollq.workers.background import Repeating
from rollq.workers.ledger.ledger import Arguments, Ledger, Transition
from rollq.workers.lifecycle.archive import archive
from rollq.workers.plan.outbox import turns
from rollq.workers.plan.outbox.tracking import Lane
from rollq.workers.plan.state import JobState
from rollq.workers.settings import Settings
from rollq.workers.store.job_store import JobStore

# Times, as multiples of a unit's lease. A lane's own is longer, as importing MLflow or drawing can
# starve the thread that renews it.
LANE_LEASES = 2
RENEW_LEASES = 0.5


class LeaseLost(Exception):
    """Another process has taken over the lane."""


@dataclass(frozen=True)
class Turn:
    """All that a lane's work needs, with the lease under which it records its progress."""

    ledger: Ledger
    job_store: JobStore
    settings: Settings
    lane: Lane
    worker: str
    patience: turns.Patience
    # Set when the process is leaving, so that the turn should end soon.
    closing: threading.Event

    @property
    def job_id(self) -> str:
        return self.job_store.job_id

    def begin(self) -> bool:
        """Takes the lease if the lane has something due and is free, and says if it did."""
        seconds = LANE_LEASES * self.settings.lease_seconds
        return self.ledger.change(self.job_id, turns.take_lease, self.lane, self.worker, seconds)

    @contextlib.contextmanager
    def keeping_lease(self) -> Iterator[None]:
        """Has a thread renew the lease during the block, and then releases it."""
        interval = RENEW_LEASES * self.settings.lease_seconds
        first_due = time.monotonic() + interval

        def renew() -> None:
            if time.monotonic() >= first_due:
                self.ledger.change(self.job_id, turns.renew_lease, self.lane, self.worker)

        renewing = Repeating(renew, interval)
        try:
            yield
        finally:
            renewing.stop()
            self.ledger.change(self.job_id, turns.release_lease, self.lane, self.worker)

    def read(self) -> JobState:
        return self.ledger.read(self.job_id)

    def archive(self) -> JobState:
        """Copies the job's progress to the store, and returns the state that is then there."""
        return archive(self.ledger, self.job_store, self.job_id)

    def mark(
        self,
        transition: Transition[Arguments, None],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> None:
        """Applies a transition under this turn's lease, and raises if that is lost."""

        def bound(state: JobState, now: float) -> None:
            transition(state, now, *args, **kwargs)

        if not self.ledger.change(self.job_id, turns.with_lease, self.lane, self.worker, bound):
            raise LeaseLost
