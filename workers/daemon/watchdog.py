"""Renews a worker's leases, and stops a unit that has hung or is no longer wanted."""

import logging
import os
import signal
import threading
import time

from rollq.workers.execution.claims import Claim, Interrupted
from rollq.workers.execution.runner import Runner
from rollq.workers.ledger.ledger import Ledger, UnknownJob
from rollq.workers.plan.leases import tick_seconds

logger = logging.getLogger(__name__)

# How long a hung unit gets to heed the signal, which it cannot inside a C call.
UNSTICK_SECONDS = 15.0
# The time between renewals of a unit's lease.
RENEW_TICKS = 2.5


class Watchdog:
    """The part of a worker that keeps its leases and watches its units."""

    def __init__(self, ledger: Ledger, runner: Runner) -> None:
        self._ledger = ledger
        self._runner = runner
        self._renew_seconds = RENEW_TICKS * tick_seconds(runner.lease_seconds)
        # The claim whose unit is being stopped.
        self._unwanted: Claim | None = None
        self._unwanted_since = 0.0

    def handle_signal(self) -> None:
        """Sets up the signal that stops a unit. The main thread, where units run, must call it."""
        signal.signal(signal.SIGALRM, self._interrupt)

    def look(self) -> None:
        """Renews the leases, and stops any unit that has lost its own. It runs at every tick."""
        self._keep_optimiser()
        for claim in self._claims():
            if not self._keep_claim(claim) and self._is_at_work(claim):
                self._stop(claim)
        if self._is_stuck():
            logger.error("A hung unit cannot be stopped, so this worker exits.")
            os._exit(1)

    def _claims(self) -> list[Claim]:
        """Returns all of the worker's claims, with that of a version which is being published."""
        publishing = self._runner.publishing
        claims = list(self._runner.claims)
        if publishing:
            claims.append(publishing)
        return claims

    def _is_at_work(self, claim: Claim) -> bool:
        return claim.is_computing or claim is self._runner.publishing

    def _keep_optimiser(self) -> None:
        """Renews the lease on the held job's optimiser, or tells the runner that it is lost."""
        runner = self._runner
        job_id = runner.held_job
        if not job_id:
            return
        if not self._ledger.renew_optimiser(job_id, runner.worker, runner.lease_seconds):
            runner.held_job = None

    def _keep_claim(self, claim: Claim) -> bool:
        """Renews a claim, or gives it up if its unit hangs, and returns whether it is kept."""
        try:
            if not self._renew_if_due(claim):
                return False
            if self._is_at_work(claim) and claim.progress.idle_seconds >= claim.timeout_seconds:
                self._runner.outcomes.record_hang(claim)
                return False
        except UnknownJob:
            return False
        return True

    def _renew_if_due(self, claim: Claim) -> bool:
        """Renews the claim's lease if it is time to, and returns False if that is refused."""
        if time.monotonic() - claim.renewed_at < self._renew_seconds:
            return True
        seconds = self._runner.lease_seconds
        if not self._ledger.renew_claim(claim.job_id, claim.unit, claim.fence, seconds):
            return False
        claim.renewed_at = time.monotonic()
        return True

    def _stop(self, claim: Claim) -> None:
        """Marks a claim as unwanted, and interrupts its unit if that runs in the main thread."""
        is_stopping_one = self._unwanted in self._claims()
        # A computing unit goes before a publishing thread, which no signal can stop.
        goes_first = claim.is_computing and claim is not self._unwanted
        if goes_first or not is_stopping_one:
            self._unwanted_since = time.monotonic()
            self._unwanted = claim
        if claim.is_computing:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGALRM)

    def _is_stuck(self) -> bool:
        """Returns whether the unwanted unit has neither stopped nor made progress for too long."""
        claim = self._unwanted
        if claim is None or claim not in self._claims():
            return False
        has_had_time = time.monotonic() - self._unwanted_since > UNSTICK_SECONDS
        return has_had_time and claim.progress.idle_seconds > claim.timeout_seconds

    def _interrupt(self, number: int, frame: object) -> None:
        """Handles the signal, by raising into the unwanted unit."""
        claim = self._unwanted
        # The unit may have ended since the signal was sent.
        if claim and claim.is_computing:
            claim.is_computing = False
            raise Interrupted
