"""Acts on how a worker's attempts end: tells the ledger, the worker's standing and its peers."""

import contextlib
import logging
import socket
import traceback
from collections.abc import Callable

from rollq.schemas.errors import RollqError, describe, printable
from rollq.schemas.job import Stage
from rollq.schemas.redaction import redact
from rollq.schemas.report import Report
from rollq.workers.execution.batches import BatchesLost
from rollq.workers.execution.blame import Blame, Hung, blame_for, is_in_job_code, mostly_unscored
from rollq.workers.execution.claims import Claim
from rollq.workers.execution.peers import Peers
from rollq.workers.execution.standing import BEFORE_RETRY, FOR_MANY, FOR_OTHERS, Standing
from rollq.workers.ledger.ledger import Ledger, UnknownJob
from rollq.workers.lifecycle.archive import reconcile
from rollq.workers.plan import claiming, control
from rollq.workers.plan.adverts import Verdict
from rollq.workers.plan.failures import failing, voting
from rollq.workers.plan.failures.failing import MAX_VOTE_LENGTH, Failure
from rollq.workers.plan.failures.voting import Able
from rollq.workers.plan.planner import claimed
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Unit
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store

logger = logging.getLogger(__name__)

# How many characters from the end of a traceback go into the job's events.
TRACE_LENGTH = 1500
# So many workers may need longer for their tries than the usual wait for others.
MANY_WORKERS = 3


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
        self._host = socket.gethostname()
        self._peers = peers
        self._standing = standing
        # Finds out whether this worker would fail any unit. It then exits.
        self._is_broken = is_broken

    def check_scores(self, state: JobState, unit: Unit, report: Report) -> None:
        """Raises if a reward has failed on most of the batch, and another worker should try it."""
        error = mostly_unscored(report)
        if error is None:
            return
        cause = _as_in_a_vote(error)
        if self._standing.is_shared(state.id, unit.stage, cause):
            return
        if self._is_old_illness(unit.stage, cause):
            raise error
        able = self._peers.able_workers(state, unit.stage)
        others = [v.host for v in voting.failures_at(state, unit) if v.worker != self._worker]
        is_seconded = voting.is_seconded([self._host, *others], able)
        is_confirmed = is_seconded and self._standing.is_proven(state.id, unit.stage)
        if self._others_to_try(state, unit) and not is_confirmed:
            raise error

    def record_success(self, state: JobState, unit: Unit, report: Report) -> None:
        """Tells the workers that failed at a unit, which this one has now committed."""
        stage = state.served_as(unit.stage)
        trouble = mostly_unscored(report)
        others = [v for v in voting.failures_at(state, unit) if v.worker != self._worker]
        # A fused unit does not show that the worker can also finish a step, and store it.
        if trouble is None and not state.is_fused(unit):
            self._standing.note_success(state.id, stage)
        elif trouble and others:
            self._standing.note_shared(state.id, stage, _as_in_a_vote(trouble))
        for vote in others:
            is_sick = trouble is None
            verdict = Verdict(job_id=state.id, stage=stage, cause=vote.cause, is_sick=is_sick)
            self._peers.tell(vote.worker, verdict)

    def record_failure(self, claim: Claim, error: Exception) -> None:
        """Ends the attempt that raised this error, in the way that its cause calls for."""
        if isinstance(error, UnknownJob):
            raise error
        job_id = claim.job_id
        unit = claim.unit
        change = self._ledger.change
        blame = blame_for(error, unit.stage)
        trace = _trace_of(error)
        level = logging.WARNING if trace and blame.consequence == "retry" else logging.INFO
        logger.log(level, "%s %s failed: %s", job_id, unit.key, trace or printable(describe(error)))
        self._ledger.drop_batch(job_id, claim.fence)
        state = self._reconciled(job_id)
        stage = state.served_as(unit.stage)
        failure = self._failure(state, unit, error, blame)
        if not claimed(state, unit, claim.fence):
            return  # The job has gone on without this attempt, which may be why it failed.
        if isinstance(error, BatchesLost):
            change(job_id, failing.sample_again, unit, claim.fence, error.batches)
        elif blame.whose == "service":
            self._wait_for_service(claim, stage, failure)
        elif blame.whose == "job":
            change(job_id, failing.give_up, unit, claim.fence, failure)
        elif self._is_broken():
            change(job_id, failing.break_worker, unit, claim.fence, failure)
        elif self._is_old_illness(stage, failure.cause):
            self._standing.stand_aside(stage, failure.cause[:MAX_VOTE_LENGTH])
            self._standing.wait(job_id, stage, FOR_OTHERS)
            change(job_id, claiming.abstain, unit, claim.fence, failure)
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
            self._vote(state, claim, self._failure(state, claim.unit, error, blame))

    def record_failure_to_start(self, job_id: str, error: Exception) -> None:
        """Records why this worker could not take a job's optimiser."""
        if isinstance(error, UnknownJob):
            raise error
        state = self._ledger.read(job_id)
        update = Unit("update", state.step + 1)
        blame = blame_for(error, "update")
        failure = self._failure(state, update, error, blame)
        if blame.whose == "service" or blame.consequence == "pause_for_room":
            self._standing.wait(job_id, "update", BEFORE_RETRY)
            self._ledger.change(job_id, control.note_outage, self._worker, describe(error))
            return
        self._wait_before_retry(state, update, failure)
        able = self._peers.able_workers(state, "update")
        if not able and blame.consequence == "retry":
            raise error  # Inline, no other worker will come.
        self._ledger.change(job_id, failing.cannot_start, failure, able)

    def _failure(self, state: JobState, unit: Unit, error: Exception, blame: Blame) -> Failure:
        cause = blame.wording.format(cause=describe(error), job_id=state.id, step=unit.step)
        return Failure(
            worker=self._worker,
            cause=printable(cause),
            consequence=blame.consequence,
            trace=_trace_of(error)[-TRACE_LENGTH:] if blame.consequence == "retry" else "",
            kind=type(error).__name__,
            host=self._host,
            is_proven=self._standing.is_proven(state.id, state.served_as(unit.stage)),
            is_in_job_code=is_in_job_code(error),
        )

    def _wait_for_service(self, claim: Claim, stage: Stage, failure: Failure) -> None:
        job_id, unit = claim.job_id, claim.unit
        self._standing.wait(job_id, stage, BEFORE_RETRY)
        if self._standing.is_cut_off(job_id, stage):
            self._ledger.change(job_id, claiming.abstain, unit, claim.fence, failure)
        else:
            self._ledger.change(job_id, claiming.hand_back, unit, claim.fence, outage=failure.cause)

    def _vote(self, state: JobState, claim: Claim, failure: Failure) -> None:
        self._wait_before_retry(state, claim.unit, failure)
        able = self._peers.able_workers(state, claim.unit.stage)
        self._ledger.change(state.id, failing.give_up, claim.unit, claim.fence, failure, able)

    def _reconciled(self, job_id: str) -> JobState:
        """Reads the job. A ledger that has gone back names files that the store has deleted."""
        with contextlib.suppress(RollqError, OSError):
            return reconcile(self._ledger, JobStore(self._store, job_id), job_id)
        return self._ledger.read(job_id)

    def _is_old_illness(self, stage: Stage, cause: str) -> bool:
        """Returns whether the worker has stood aside for this very error, which is then its own."""
        return self._standing.sick.get(stage) == cause[:MAX_VOTE_LENGTH]

    def _others_to_try(self, state: JobState, unit: Unit) -> list[Able]:
        able = self._peers.able_workers(state, unit.stage)
        return [a for a in voting.untried(state, unit.stage, able) if a.worker != self._worker]

    def _wait_before_retry(self, state: JobState, unit: Unit, failure: Failure) -> None:
        """Leaves the job's stage alone: briefly if this failure will count, and else for others."""
        able = self._peers.able_workers(state, unit.stage)
        outlook = state.model_copy()
        voting.cast(outlook, failure.as_vote(unit))
        idle = [other for other in voting.untried(outlook, unit.stage, able) if not other.is_busy]
        if voting.is_agreed(outlook, unit, able):
            waits = BEFORE_RETRY
        else:
            waits = FOR_MANY if len(idle) >= MANY_WORKERS else FOR_OTHERS
        self._standing.wait(state.id, state.served_as(unit.stage), waits)


def _as_in_a_vote(error: Exception) -> str:
    return printable(describe(error))[:MAX_VOTE_LENGTH]


def _trace_of(error: Exception) -> str:
    """Returns an error's traceback, or nothing for an error of ours, which explains itself."""
    if isinstance(error, RollqError | BatchesLost):
        return ""
    return printable(redact("".join(traceback.format_exception(error))))
