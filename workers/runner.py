"""Claims a unit, does it and commits it. The Celery and the inline driver both run this."""

import functools
import logging
import secrets
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from rollq.pipeline.memory import is_out_of_memory
from rollq.pipeline.progress import note_progress
from rollq.pipeline.report import Report, measured
from rollq.schemas.errors import RewardFailing, RollqError, describe, printable
from rollq.schemas.redaction import redact
from rollq.schemas.rollouts import check_batch, from_ipc, to_ipc
from rollq.schemas.section import EngineName
from rollq.workers import control, transitions
from rollq.workers.archive import reconcile
from rollq.workers.faults import NoRoom, Outage, is_disk_full
from rollq.workers.job_store import JobStore
from rollq.workers.ledger import Ledger, UnknownJob
from rollq.workers.loaded_jobs import LoadedJobs
from rollq.workers.planner import inputs_of
from rollq.workers.state import JobState, Runtime, Unit
from rollq.workers.store import Store

logger = logging.getLogger(__name__)

MEMORY_ADVICE = " Smaller micro-batches did not help: use a smaller model or a larger device."
TRACE_LENGTH = 1500


class Interrupted(BaseException):
    """Raised into a unit from a signal handler. No `except Exception` on the way may catch it."""


@dataclass
class Claim:
    job_id: str
    unit: Unit
    token: str
    timeout_seconds: float = float("inf")
    # Only while this is set may the unit be interrupted: never during its commit.
    is_computing: bool = False


class Runner:
    def __init__(self, ledger: Ledger, store: Store, worker: str, runs_policy: bool = True) -> None:
        self._ledger, self._store, self.worker = ledger, store, worker
        self.jobs = LoadedJobs(store, runs_policy)
        self.claim: Claim | None = None
        # The job whose optimiser this worker holds.
        self.held_job: str | None = None
        # Held while a unit runs, and by whoever else touches `jobs`.
        self.busy = threading.Lock()

    def run(self, job_id: str, unit: Unit) -> None:
        """Does nothing if the unit is not there to be claimed. Errors go to the ledger."""
        claim = Claim(job_id, unit, secrets.token_hex(8))
        with self.busy:
            if not self._ledger.change(job_id, transitions.claim, unit, self.worker, claim.token):
                return
            note_progress()
            self.claim, in_step = claim, False
            try:
                in_step = self._attempt(self._ledger.read(job_id), claim)
            except Interrupted:
                self._ledger.change(job_id, transitions.hand_back, unit, claim.token)
                raise
            except Exception as error:
                # It is raised before the weights are touched, and they are about to be saved.
                in_step = isinstance(error, RewardFailing)
                self._report_failure(claim, error)
            finally:
                self.claim = None
                trains = unit.stage == "update" and unit.kind != "eval"
                if trains and not in_step and (work := self.jobs.get(job_id)):
                    work.drop_training_state()

    def take(self, job_id: str, default_engine: EngineName) -> bool:
        """Takes the job's optimiser, if no other worker holds it and this one reaches the store."""
        files = JobStore(self._store, job_id)
        try:
            state = reconcile(self._ledger, files, job_id)
            runtime = state.runtime or _resolve(files, state, default_engine)
        except (Outage, NoRoom) as error:
            self._ledger.change(job_id, control.note_outage, self.worker, describe(error))
            return False
        except RollqError as error:
            self._ledger.change(job_id, control.end, "failed", f"The job cannot start: {error}")
            return False
        if self._ledger.change(job_id, control.take_optimiser, self.worker, runtime):
            self.held_job = job_id
        return self.held_job == job_id

    def _attempt(self, state: JobState, claim: Claim) -> bool:
        unit = claim.unit
        entry = state.units.get(unit.key)
        if not (entry and entry.lease and entry.lease.token == claim.token):
            return False  # The job ended, or went on without this worker, just after the claim.
        claim.timeout_seconds = state.unit.timeout_seconds
        with measured() as report:
            try:
                claim.is_computing = True
                commit = self._compute(state, claim, report)
            finally:
                claim.is_computing = False
        logger.info("%s %s took %.2f s", state.id, unit.key, report.seconds)
        return commit()

    def _compute(self, state: JobState, claim: Claim, report: Report) -> Callable[[], bool]:
        """Writes the unit's output under its token, and returns what commits it."""
        unit, token, ledger = claim.unit, claim.token, self._ledger
        work, sources = self.jobs.use(state, unit, self.held_job), []
        for source in inputs_of(state, unit):
            sources.append(
                from_ipc(ledger.read_batch(state.id, str(state.units[source.key].output)))
            )
            check_batch(sources[-1], source.stage, work.job)
        if unit.stage != "update":
            batch = work.batch(state, unit, sources, report)
            check_batch(batch, unit.stage, work.job)
            ledger.write_batch(state.id, token, to_ipc(batch))
            return functools.partial(self._commit_batch, claim, report)
        if unit.kind == "checkpoint":
            saved = work.checkpoint(state, token, report)
            commit = transitions.commit_checkpoint
            return lambda: ledger.change(state.id, commit, unit, token, saved, report)
        rollouts = pa.concat_tables(sources)
        if unit.kind == "eval":
            result = work.evaluation(state, unit, token, rollouts, report)
            return lambda: ledger.change(state.id, transitions.commit_evaluation, result, report)
        record = work.step(state, unit, token, rollouts, report)
        tokens = len(pc.list_flatten(rollouts["response_ids"]))
        return lambda: ledger.change(state.id, transitions.commit_step, record, report, tokens)

    def _commit_batch(self, claim: Claim, report: Report) -> bool:
        job_id, token = claim.job_id, claim.token
        if self._ledger.change(job_id, transitions.commit_batch, claim.unit, token, report):
            return True
        self._ledger.drop_batch(job_id, token)
        return False

    def _report_failure(self, claim: Claim, error: Exception) -> None:
        job_id, unit, token, ledger = claim.job_id, claim.unit, claim.token, self._ledger
        if isinstance(error, UnknownJob):
            raise error
        cause = describe(error) + (MEMORY_ADVICE if is_out_of_memory(error) else "")
        # An error of ours explains itself. Others need their trace.
        trace = "" if isinstance(error, RollqError) else redact(traceback.format_exc())
        if isinstance(error, NoRoom) or is_disk_full(error):
            if not isinstance(error, NoRoom):
                cause = f"The disk is full, in the store or on {self.worker}: {cause}. Free some."
            ledger.drop_batch(job_id, token)
            ledger.change(job_id, transitions.hand_back, unit, token)
            ledger.change(job_id, control.pause, f"{cause} Then run `rollq resume {job_id}`.")
            trace = ""
        elif isinstance(error, RewardFailing):
            fix = (
                f"Remove the cause, and `rollq resume {job_id}` scores the step again. A changed "
                "reward needs a new job, which `rollq submit JOB --from` can start from here."
            )
            cause = f"In step {unit.step}, {cause} {fix}"
            ledger.change(job_id, transitions.pause_at, unit, token, cause)
        elif isinstance(error, Outage):
            ledger.change(job_id, transitions.hand_back, unit, token, cause)
        else:
            retry = bool(trace)
            ledger.change(
                job_id, transitions.give_up, unit, token, cause, retry, trace[-TRACE_LENGTH:]
            )
        level = logging.WARNING if trace else logging.INFO
        logger.log(level, "%s %s failed: %s", job_id, unit.key, printable(trace or cause))


def _resolve(files: JobStore, state: JobState, default_engine: EngineName) -> Runtime:
    from rollq.pipeline.models.loading import default_dtype

    job = files.read_job(state)
    return Runtime(
        dtype=default_dtype() if job.model.dtype == "auto" else job.model.dtype,
        engine=default_engine if job.generate.engine == "auto" else job.generate.engine,
    )
