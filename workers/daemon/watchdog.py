"""Renews a worker's leases, and stops a unit that has hung or is no longer wanted."""

import logging
import os
import signal
import threading
import time

from rollq.pipeline.system.progress import seconds_without_progress
from rollq.workers.execution.claims import Claim, Interrupted
from rollq.workers.execution.runner import Runner
from rollq.workers.ledger.ledger import Ledger, UnknownJob
from rollq.workers.plan import control, transitions
from rollq.workers.plan.leases import tick_seconds

logger = logging.getLogger(__name__)

# How long a hung unit gets to heed the signal, which it cannot inside a C call.
UNSTICK_SECONDS = 15.0
# Between renewals of a unit's lease. Each is a write of the job's whole document.
RENEW_TICKS = 2.5


class Watchdog:
    """Must be made in the main thread, where units run."""

    def __init__(self, ledger: Ledger, runner: Runner) -> None:
        self._ledger, self._runner = ledger, runner
        self._renew_seconds = RENEW_TICKS * tick_seconds(runner.lease_seconds)
        self._unwanted: Claim | None = None
        self._unwanted_since = 0.0
        signal.signal(signal.SIGALRM, self._interrupt)

    def look(self) -> None:
        """Called from another thread, once a second."""
        runner = self._runner
        if job_id := runner.held_job:
            try:
                still_held = self._ledger.change(job_id, control.keep_optimiser, runner.worker)
            except UnknownJob:
                still_held = False
            if not still_held:
                runner.held_job = None
        for claim in self._claims():
            if self._renew(claim) or not self._is_at_work(claim):
                continue
            if self._unwanted not in self._claims() or (
                claim.is_computing and claim is not self._unwanted
            ):
                self._unwanted, self._unwanted_since = claim, time.monotonic()
            if claim.is_computing:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGALRM)
        if (
            (unwanted := self._unwanted) in self._claims()
            and unwanted
            and time.monotonic() - self._unwanted_since > UNSTICK_SECONDS
            and seconds_without_progress() > unwanted.timeout_seconds
        ):
            logger.error("A hung unit cannot be stopped, so this worker exits.")
            os._exit(1)

    def _claims(self) -> list[Claim]:
        publishing = self._runner.publishing
        return [*self._runner.claims, *([publishing] if publishing else [])]

    def _is_at_work(self, claim: Claim) -> bool:
        return claim.is_computing or claim is self._runner.publishing

    def _renew(self, claim: Claim) -> bool:
        job_id, unit, fence = claim.job_id, claim.unit, claim.fence
        try:
            if time.monotonic() - claim.renewed_at >= self._renew_seconds:
                if not self._ledger.change(job_id, transitions.renew, unit, fence):
                    return False
                claim.renewed_at = time.monotonic()
            if not self._is_at_work(claim) or seconds_without_progress() < claim.timeout_seconds:
                return True
            cause = (
                f"it made no progress for {claim.timeout_seconds:g} s. If it needs that long, "
                "raise unit.timeout_seconds."
            )
            self._ledger.change(job_id, transitions.give_up, unit, fence, cause, True)
        except UnknownJob:
            pass
        return False

    def _interrupt(self, number: int, frame: object) -> None:
        # The unit may have ended since the signal was sent.
        if (claim := self._unwanted) and claim.is_computing:
            claim.is_computing = False
            raise Interrupted
