"""Acts on how a worker's attempts end: tells the ledger, the worker's standing and its peers."""

import contextlib
import logging
import socket
import traceback
from collections.abc import Callable

from rollq.schemas.errors import RollqError, describe, printable
from rollq.schemas.redaction import redact
from rollq.schemas.report import Report
from rollq.workers.execution.batches import BatchesLost
from rollq.workers.execution.blame import Blame, Hung, blame_for, mostly_unscored
from rollq.workers.execution.claims import Claim
from rollq.workers.execution.peers import Peers
from rollq.workers.execution.standing import BEFORE_RETRY, FOR_OTHERS, Standing
from rollq.workers.ledger.ledger import Ledger, UnknownJob
from rollq.workers.lifecycle.archive import reconcile
from rollq.workers.plan import claiming, control, failing
from rollq.workers.plan.adverts import Verdict
from rollq.workers.plan.failing import MAX_VOTE_LENGTH, Failure
from rollq.workers.plan.planner import claimed
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Unit
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store

logger = logging.getLogger(__name__)

# How many characters from the end of a traceback go into the job's events.
TRACE_LENGTH = 1500


class Outcomes:
    """The part of a worker that applies the table of `blame`."""

    def __init__(
        self,
        ledger: Ledger,
        store: Store,
        worker: str,
        peers: Peers,
        standing: Standing,
        is_broken: Callable[[], bool],
    ) -> None:
        self._ledger = ledger
        self._store = store
        self._worker = worker
        self._peers = peers
        self._standing = standing
        # Finds out whether this worker would fail any unit. It then exits.
        self._is_broken = is_broken

    def check_scores(self, state: JobState, unit: Unit, report: Report) -> None:
        """Raises if a reward has failed on most of the batch, and another worker should try it."""
        error = mostly_unscored(report)
        if error is None:
            return
        others_failed = [v for v in failing.votes_on(state, unit) if v.worker != self._worker]
        is_confirmed = bool(others_failed) and self._standing.is_proven(state.id, unit.stage)
        may_be_mine = self._others_may_try(state, unit) and not is_confirmed
        if may_be_mine or self._is_old_illness(unit, printable(describe(error))):
            raise error

    def record_success(self, state: JobState, unit: Unit, report: Report) -> None:
        """Tells the workers that failed at a unit, which this one has now committed."""
        is_sound = mostly_unscored(report) is None
        if is_sound:
            self._standing.note_success(state.id, unit.stage)
        for vote in failing.votes_on(state, unit):
            if vote.worker != self._worker:
                cause = vote.cause
                verdict = Verdict(job_id=state.id, stage=unit.stage, cause=cause, is_sick=is_sound)
                self._peers.tell(vote.worker, verdict)

    def record_failure(self, claim: Claim, error: Exception) -> None:
        """Ends the attempt that raised this error, in the way that its cause calls for."""
        if isinstance(error, UnknownJob):
            raise error
        job_id = claim.job_id
        unit = claim.unit
        change = self._ledger.change
        blame = blame_for(error, unit.stage)
        failure = self._failure(job_id, unit, error, blame)
        level = logging.WARNING if failure.trace else logging.INFO
        logger.log(level, "%s %s failed: %s", job_id, unit.key, _trace_of(error) or failure.cause)
        self._ledger.drop_batch(job_id, claim.fence)
        state = self._reconciled(job_id)
        if not claimed(state, unit, claim.fence):
            return  # The job has gone on without this attempt, which may be why it failed.
        if isinstance(error, BatchesLost):
            change(job_id, failing.sample_again, unit, claim.fence, error.batches)
        elif blame.whose == "service":
            self._standing.wait(job_id, unit.stage, BEFORE_RETRY)
            change(job_id, claiming.hand_back, unit, claim.fence, outage=failure.cause)
        elif blame.whose == "job":
            change(job_id, failing.give_up, unit, claim.fence, failure)
        elif self._is_broken():
            change(job_id, failing.break_worker, unit, claim.fence, failure)
        elif self._is_old_illness(unit, failure.cause):
            self._standing.stand_aside(unit.stage, failure.cause[:MAX_VOTE_LENGTH])
            change(job_id, claiming.hand_back, unit, claim.fence, outage=failure.cause)
        else:
            self._vote(state, claim, failure)

    def record_hang(self, claim: Claim) -> None:
        """Ends an attempt that makes no progress. It waits for nothing but the ledger."""
        error = Hung(
            f"it made no progress for {claim.timeout_seconds:g} s. If it needs that long, "
            "raise unit.timeout_seconds."
        )
        state = self._ledger.read(claim.job_id)
        if claimed(state, claim.unit, claim.fence):
            blame = blame_for(error, claim.unit.stage)
            self._vote(state, claim, self._failure(claim.job_id, claim.unit, error, blame))

    def record_failure_to_start(self, job_id: str, error: Exception) -> None:
        """Records why this worker could not take a job's optimiser."""
        if isinstance(error, UnknownJob):
            raise error
        state = self._ledger.read(job_id)
        update = Unit("update", state.step + 1)
        blame = blame_for(error, "update")
        failure = self._failure(job_id, update, error, blame)
        if blame.whose == "service" or blame.consequence == "pause_for_room":
            self._standing.wait(job_id, "update", BEFORE_RETRY)
            self._ledger.change(job_id, control.note_outage, self._worker, describe(error))
            return
        self._wait_before_retry(state, update)
        able = self._peers.able_workers(state, "update")
        if not able and blame.consequence == "retry":
            raise error  # Inline, no other worker will come.
        self._ledger.change(job_id, failing.cannot_start, failure, able)

    def _failure(self, job_id: str, unit: Unit, error: Exception, blame: Blame) -> Failure:
        cause = blame.wording.format(cause=describe(error), job_id=job_id, step=unit.step)
        is_proven = self._standing.is_proven(job_id, unit.stage)
        return Failure(
            worker=self._worker,
            cause=printable(cause),
            consequence=blame.consequence,
            trace=_trace_of(error)[-TRACE_LENGTH:] if blame.consequence == "retry" else "",
            proven_host=socket.gethostname() if is_proven else None,
        )

    def _vote(self, state: JobState, claim: Claim, failure: Failure) -> None:
        self._wait_before_retry(state, claim.unit)
        able = self._peers.able_workers(state, claim.unit.stage)
        self._ledger.change(state.id, failing.give_up, claim.unit, claim.fence, failure, able)

    def _reconciled(self, job_id: str) -> JobState:
        """Reads the job. A ledger that has gone back names files that the store has deleted."""
        with contextlib.suppress(RollqError, OSError):
            return reconcile(self._ledger, JobStore(self._store, job_id), job_id)
        return self._ledger.read(job_id)

    def _is_old_illness(self, unit: Unit, cause: str) -> bool:
        """Returns whether the worker has stood aside for this very error, which is then its own."""
        return self._standing.sick.get(unit.stage) == cause[:MAX_VOTE_LENGTH]

    def _others_may_try(self, state: JobState, unit: Unit) -> bool:
        able = self._peers.able_workers(state, unit.stage)
        return bool(failing.untried(state, unit, able) - {self._worker})

    def _wait_before_retry(self, state: JobState, unit: Unit) -> None:
        waits = FOR_OTHERS if self._others_may_try(state, unit) else BEFORE_RETRY
        self._standing.wait(state.id, unit.stage, waits)


def _trace_of(error: Exception) -> str:
    """Returns an error's traceback, or nothing for an error of ours, which explains itself."""
    if isinstance(error, RollqError | BatchesLost):
        return ""
    return printable(redact("".join(traceback.format_exception(error))))
