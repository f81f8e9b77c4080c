"""Claims a unit, does it and commits it. The Celery and the inline driver both run this."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable
from typing import Protocol

import pyarrow as pa

from rollq.pipeline.metrics.measuring import measured
from rollq.pipeline.system.progress import note_progress
from rollq.schemas.errors import RewardFailing, RollqError, describe
from rollq.schemas.job import Job, Stage
from rollq.schemas.report import Report
from rollq.schemas.rollouts import check_batch, from_ipc, to_ipc
from rollq.schemas.sections.section import EngineName
from rollq.schemas.token_columns import lengths_of
from rollq.workers.execution.claims import Claim, new_fence, record_failure
from rollq.workers.execution.loaded_jobs import LoadedJobs
from rollq.workers.faults import NoRoom, Outage
from rollq.workers.ledger.ledger import Ledger, UnknownJob
from rollq.workers.lifecycle.archive import reconcile
from rollq.workers.plan import claiming, committing, control
from rollq.workers.plan.leases import DEFAULT_LEASE_SECONDS
from rollq.workers.plan.planner import inputs_of
from rollq.workers.plan.state import JobState, Runtime
from rollq.workers.plan.units import Unit
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from rollq.workers.store.version_store import Published

logger = logging.getLogger(__name__)

# Commits the result of a unit, and returns whether the ledger accepted it. That of a version
# only starts the publishing, and always returns True.
Commit = Callable[[], bool]


class Peers(Protocol):
    """The other workers, of which an inline run has none."""

    def wake(self, job_id: str) -> None:
        """Tells the workers of the units that a commit has made ready."""

    def unshared_stages(self, state: JobState) -> list[Stage]:
        """Returns the stages that only this worker serves, with the model that it trains."""


class Runner:
    """The part of a worker that runs units, one at a time."""

    def __init__(
        self,
        ledger: Ledger,
        store: Store,
        worker: str,
        jobs: LoadedJobs | None = None,
        peers: Peers | None = None,
        lease_seconds: float = DEFAULT_LEASE_SECONDS,
        is_broken: Callable[[], bool] = lambda: False,
    ) -> None:
        self._ledger = ledger
        self._store = store
        self._peers = peers
        # Finds out whether this worker would fail any unit, before a job is failed or paused.
        self._is_broken = is_broken
        self.worker = worker
        self.lease_seconds = lease_seconds
        self.jobs = jobs or LoadedJobs(store)
        # The unit that is running, and then those that its engine has started on too.
        self.claims: list[Claim] = []
        # A version that another thread is writing meanwhile.
        self.publishing: Claim | None = None
        # The job whose optimiser this worker holds.
        self.held_job: str | None = None
        self.is_leaving = False
        # How many units have raised here.
        self.failures = 0
        # Locked while a unit runs, and by whoever else unloads a job.
        self.busy = threading.Lock()

    def run(self, job_id: str, unit: Unit) -> None:
        """Claims the unit and runs it, if it is there to be claimed. Errors go to the ledger."""
        claim = Claim(job_id, unit)
        with self.busy:
            is_claimed = self._ledger.change(
                job_id, claiming.claim, unit, self.worker, claim.fence, self.lease_seconds
            )
            if not is_claimed:
                return
            self.claims = [claim]
            try:
                is_committed = self._run_oldest()
                while is_committed and self.claims and not self.is_leaving:
                    self._wake(job_id)
                    is_committed = self._run_oldest()
            finally:
                self._hand_back_claims()
        if is_committed and unit.stage == "update" and unit.kind == "train":
            # Only this worker can publish the step's version, so it waits for no message.
            self.run(job_id, unit._replace(kind="version"))

    def take(self, job_id: str, default_engine: EngineName) -> bool:
        """Takes the job's optimiser, if no other worker holds it and this one reaches the store."""
        job_store = JobStore(self._store, job_id)
        try:
            state = reconcile(self._ledger, job_store, job_id)
            runtime = state.runtime or _resolve_runtime(job_store, state, default_engine)
        except (Outage, NoRoom) as error:
            self._ledger.change(job_id, control.note_outage, self.worker, describe(error))
            return False
        except RollqError as error:
            self._ledger.change(job_id, control.end, "failed", f"The job cannot start: {error}")
            return False
        is_taken = self._ledger.change(
            job_id, control.take_optimiser, self.worker, runtime, self.lease_seconds
        )
        if is_taken:
            self.held_job = job_id
        return self.held_job == job_id

    def _run_oldest(self) -> bool:
        """Runs the oldest claimed unit, and returns whether it committed.

        Its claim stays in the list only if it is interrupted.
        """
        claim = self.claims[0]
        is_committed = False
        weights_match_ledger = False
        note_progress()
        try:
            is_committed = self._attempt(self._ledger.read(claim.job_id), claim)
            weights_match_ledger = is_committed
        except Exception as error:
            self.failures += 1
            # That error is raised before the weights are touched, and they are about to be saved.
            weights_match_ledger = isinstance(error, RewardFailing)
            record_failure(self._ledger, claim, error, self.worker, self._is_broken)
        finally:
            uses_optimiser = claim.unit.stage == "update" and claim.unit.kind != "eval"
            work = self.jobs.get(claim.job_id)
            if work and uses_optimiser and not weights_match_ledger:
                work.drop_training_state()
        self.claims = self.claims[1:]
        return is_committed

    def _hand_back_claims(self) -> None:
        unfinished = self.claims
        self.claims = []
        for claim in unfinished:
            self._ledger.change(claim.job_id, claiming.hand_back, claim.unit, claim.fence)

    def _attempt(self, state: JobState, claim: Claim) -> bool:
        """Computes the unit and commits it, and returns whether the ledger accepted it."""
        if not claiming.claimed(state, claim.unit, claim.fence):
            return False  # The job ended, or went on without this worker, just after the claim.
        claim.timeout_seconds = state.unit.timeout_seconds
        with measured() as report:
            try:
                claim.is_computing = True
                commit = self._compute(state, claim, report)
            finally:
                claim.is_computing = False
        logger.info("%s %s took %.2f s", state.id, claim.unit.key, report.seconds)
        return commit()

    def _compute(self, state: JobState, claim: Claim, report: Report) -> Commit:
        """Writes the unit's output under its fence, and returns what commits it."""
        unit = claim.unit
        fence = claim.fence
        change = self._ledger.change
        work = self.jobs.use(state, unit, self.held_job)
        batches = [self._read_output(state, source, work.job) for source in inputs_of(state, unit)]

        if unit.stage != "update":
            batch = work.run_stage(state, unit, batches, report, lambda: self._claim_alike(claim))
            check_batch(batch, unit.stage, work.job)
            self._ledger.write_batch(state.id, fence, to_ipc(batch))
            return functools.partial(self._commit_batch, claim, report)

        if unit.kind == "version":
            publish = work.prepare_version(state, fence, report)
            return functools.partial(self._start_publishing, state, claim, publish, report)

        if unit.kind == "checkpoint":
            saved = work.write_checkpoint(state, fence, report)
            return lambda: change(
                state.id, committing.commit_checkpoint, unit, fence, saved, report
            )

        rollouts = pa.concat_tables(batches)
        if unit.kind == "eval":
            evaluation = work.gather_evaluation(state, unit, fence, rollouts, report)
            return lambda: change(state.id, committing.commit_evaluation, evaluation, report)

        record = work.train_step(state, unit, fence, rollouts, report)
        tokens = int(lengths_of(rollouts["response_ids"]).sum())
        unshared = self._peers.unshared_stages(state) if self._peers else []
        return lambda: change(state.id, committing.commit_step, record, report, tokens, unshared)

    def _read_output(self, state: JobState, unit: Unit, job: Job) -> pa.Table:
        """Returns the batch that a unit has committed, with its columns checked."""
        fence = str(state.units[unit].output)
        batch = from_ipc(self._ledger.read_batch(state.id, fence))
        check_batch(batch, unit.stage, job)
        return batch

    def _commit_batch(self, claim: Claim, report: Report) -> bool:
        is_committed = self._ledger.change(
            claim.job_id, committing.commit_batch, claim.unit, claim.fence, report
        )
        if not is_committed:
            self._ledger.drop_batch(claim.job_id, claim.fence)
        return is_committed

    def _claim_alike(self, running: Claim) -> tuple[int, int] | None:
        """Claims one more unit for the running engine, and returns its step and batch, if any."""
        job_id = running.job_id
        fence = new_fence()
        unit = self._ledger.change(
            job_id, claiming.claim_alike, running.unit, self.worker, fence, self.lease_seconds
        )
        if unit is None:
            return None
        self.claims = [*self.claims, Claim(job_id, unit, fence)]
        return unit.step, unit.batch

    def _start_publishing(
        self, state: JobState, claim: Claim, publish: Callable[[], Published], report: Report
    ) -> bool:
        """Publishes a version: at once if inline, and else in a thread while other units run."""
        write_and_commit = functools.partial(self._publish, state, claim, publish, report)

        def in_background() -> None:
            with contextlib.suppress(UnknownJob, Outage):
                try:
                    write_and_commit()
                finally:
                    if self.publishing is claim:
                        self.publishing = None
                self._wake(state.id)

        work = self.jobs.get(state.id)
        if self._peers and work:
            self.publishing = claim
            work.publisher = threading.Thread(target=in_background, daemon=True)
            work.publisher.start()
        else:
            write_and_commit()
        return True

    def _publish(
        self, state: JobState, claim: Claim, publish: Callable[[], Published], report: Report
    ) -> None:
        """Writes the last step's version to the store, and commits it."""
        started = time.perf_counter()
        record = state.records[state.step]
        try:
            version, delta, stored_bytes = publish()
            report.seconds += time.perf_counter() - started
            report.metrics = {"update/publish_bytes": stored_bytes}
            self._ledger.change(
                state.id, committing.commit_version, record, claim.fence, version, delta, report
            )
        except Exception as error:
            record_failure(self._ledger, claim, error, self.worker)

    def _wake(self, job_id: str) -> None:
        if self._peers:
            self._peers.wake(job_id)


def _resolve_runtime(job_store: JobStore, state: JobState, default_engine: EngineName) -> Runtime:
    """Returns the settings that depend on the device, with what `auto` means on this worker."""
    from rollq.pipeline.models.devices import resolve_dtype, resolve_micro_batch_tokens

    job = job_store.read_job(state)
    return Runtime(
        dtype=resolve_dtype(job.model.dtype),
        engine=default_engine if job.generate.engine == "auto" else job.generate.engine,
        micro_batch_tokens=resolve_micro_batch_tokens(job.train.micro_batch_tokens),
    )
