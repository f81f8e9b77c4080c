"""Claims a unit, does it and commits it. The Celery and the inline driver both run this."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc

from rollq.pipeline.metrics.measuring import measured
from rollq.pipeline.system.progress import note_progress
from rollq.schemas.errors import RewardFailing, RollqError, describe
from rollq.schemas.job import Stage
from rollq.schemas.report import Report
from rollq.schemas.rollouts import check_batch, from_ipc, to_ipc
from rollq.schemas.sections.section import EngineName
from rollq.workers.execution.claims import Claim, new_fence, record_failure
from rollq.workers.execution.loaded_jobs import LoadedJobs
from rollq.workers.faults import NoRoom, Outage
from rollq.workers.ledger.ledger import Ledger, UnknownJob
from rollq.workers.lifecycle.archive import reconcile
from rollq.workers.plan import control, transitions
from rollq.workers.plan.leases import LEASE_SECONDS
from rollq.workers.plan.planner import inputs_of
from rollq.workers.plan.state import JobState, Runtime, Unit
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from rollq.workers.store.version_store import Published

logger = logging.getLogger(__name__)


class Peers(Protocol):
    """The other workers, of which an inline run has none."""

    def wake(self, job_id: str) -> None:
        """Tells them of the units that a commit has made ready."""

    def unshared_stages(self, state: JobState) -> list[Stage]:
        """Those that only this worker serves, with the model that it trains."""


class Runner:
    def __init__(
        self,
        ledger: Ledger,
        store: Store,
        worker: str,
        jobs: LoadedJobs | None = None,
        peers: Peers | None = None,
        lease_seconds: float = LEASE_SECONDS,
    ) -> None:
        self.lease_seconds = lease_seconds
        self._ledger, self._store, self.worker, self._peers = ledger, store, worker, peers
        self.jobs = jobs or LoadedJobs(store)
        # The unit that is running, and then those that its engine has started on too.
        self.claims: list[Claim] = []
        # A version that another thread is writing meanwhile.
        self.publishing: Claim | None = None
        # The job whose optimiser this worker holds.
        self.held_job: str | None = None
        self.is_leaving = False
        # Held while a unit runs, and by whoever else touches `jobs`.
        self.busy = threading.Lock()

    def run(self, job_id: str, unit: Unit) -> None:
        """Does nothing if the unit is not there to be claimed. Errors go to the ledger."""
        claim = Claim(job_id, unit)
        with self.busy:
            if not self._ledger.change(
                job_id, transitions.claim, unit, self.worker, claim.fence, self.lease_seconds
            ):
                return
            self.claims = [claim]
            try:
                while (is_done := self._run_first()) and self.claims and not self.is_leaving:
                    self._wake(job_id)
            finally:
                unfinished, self.claims = self.claims, []
                for other in unfinished:
                    self._ledger.change(job_id, transitions.hand_back, other.unit, other.fence)
        if is_done and unit == Unit("update", unit.step):
            self.run(job_id, unit._replace(kind="version"))

    def take(self, job_id: str, default_engine: EngineName) -> bool:
        """Takes the job's optimiser, if no other worker holds it and this one reaches the store."""
        job_store = JobStore(self._store, job_id)
        try:
            state = reconcile(self._ledger, job_store, job_id)
            runtime = state.runtime or _resolve(job_store, state, default_engine)
        except (Outage, NoRoom) as error:
            self._ledger.change(job_id, control.note_outage, self.worker, describe(error))
            return False
        except RollqError as error:
            self._ledger.change(job_id, control.end, "failed", f"The job cannot start: {error}")
            return False
        if self._ledger.change(
            job_id, control.take_optimiser, self.worker, runtime, self.lease_seconds
        ):
            self.held_job = job_id
        return self.held_job == job_id

    def _run_first(self) -> bool:
        """Its claim stays in the list only if it is interrupted."""
        claim, is_done, in_step = self.claims[0], False, False
        note_progress()
        try:
            is_done = in_step = self._attempt(self._ledger.read(claim.job_id), claim)
        except Exception as error:
            # It is raised before the weights are touched, and they are about to be saved.
            in_step = isinstance(error, RewardFailing)
            record_failure(self._ledger, claim, error, self.worker)
        finally:
            trains = claim.unit.stage == "update" and claim.unit.kind != "eval"
            if trains and not in_step and (work := self.jobs.get(claim.job_id)):
                work.drop_training_state()
        self.claims = self.claims[1:]
        return is_done

    def _attempt(self, state: JobState, claim: Claim) -> bool:
        if not transitions.claimed(state, claim.unit, claim.fence):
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

    def _compute(self, state: JobState, claim: Claim, report: Report) -> Callable[[], bool]:
        """Writes the unit's output under its fence, and returns what commits it."""
        unit, fence, ledger = claim.unit, claim.fence, self._ledger
        work, sources = self.jobs.use(state, unit, self.held_job), []
        for source in inputs_of(state, unit):
            sources.append(
                from_ipc(ledger.read_batch(state.id, str(state.units[source.key].output)))
            )
            check_batch(sources[-1], source.stage, work.job)
        if unit.stage != "update":
            batch = work.batch(state, unit, sources, report, lambda: self._claim_later(claim))
            check_batch(batch, unit.stage, work.job)
            ledger.write_batch(state.id, fence, to_ipc(batch))
            return functools.partial(self._commit_batch, claim, report)
        if unit.kind == "version":
            publish = work.version(state, fence, report)
            return functools.partial(self._start_publishing, state, claim, publish, report)
        if unit.kind == "checkpoint":
            saved = work.checkpoint(state, fence, report)
            commit = transitions.commit_checkpoint
            return lambda: ledger.change(state.id, commit, unit, fence, saved, report)
        rollouts = pa.concat_tables(sources)
        if unit.kind == "eval":
            result = work.evaluation(state, unit, fence, rollouts, report)
            return lambda: ledger.change(state.id, transitions.commit_evaluation, result, report)
        record = work.step(state, unit, fence, rollouts, report)
        tokens = len(pc.list_flatten(rollouts["response_ids"]))
        unshared = self._peers.unshared_stages(state) if self._peers else []
        return lambda: ledger.change(
            state.id, transitions.commit_step, record, report, tokens, unshared
        )

    def _commit_batch(self, claim: Claim, report: Report) -> bool:
        job_id, fence = claim.job_id, claim.fence
        if self._ledger.change(job_id, transitions.commit_batch, claim.unit, fence, report):
            return True
        self._ledger.drop_batch(job_id, fence)
        return False

    def _claim_later(self, running: Claim) -> tuple[int, int] | None:
        job_id, fence = running.job_id, new_fence()
        unit = self._ledger.change(
            job_id, transitions.claim_alike, running.unit, self.worker, fence, self.lease_seconds
        )
        if unit is None:
            return None
        self.claims = [*self.claims, Claim(job_id, unit, fence)]
        return unit.step, unit.batch

    def _start_publishing(
        self, state: JobState, claim: Claim, publish: Callable[[], Published], report: Report
    ) -> bool:
        def write_and_commit() -> None:
            started, record = time.perf_counter(), state.records[state.step]
            try:
                version, delta, size = publish()
                report.seconds += time.perf_counter() - started
                report.metrics = {"update/publish_bytes": size}
                commit = transitions.commit_version
                self._ledger.change(state.id, commit, record, claim.fence, version, delta, report)
            except Exception as error:
                record_failure(self._ledger, claim, error, self.worker)

        def in_background() -> None:
            with contextlib.suppress(UnknownJob, Outage):
                try:
                    write_and_commit()
                finally:
                    self.publishing = None if self.publishing is claim else self.publishing
                self._wake(state.id)

        if self._peers and (work := self.jobs.get(state.id)):
            self.publishing = claim
            work.publisher = threading.Thread(target=in_background, daemon=True)
            work.publisher.start()
        else:
            write_and_commit()
        return True

    def _wake(self, job_id: str) -> None:
        if self._peers:
            self._peers.wake(job_id)


def _resolve(job_store: JobStore, state: JobState, default_engine: EngineName) -> Runtime:
    from rollq.pipeline.models.loading import resolve_dtype

    job = job_store.read_job(state)
    return Runtime(
        dtype=resolve_dtype(job.model.dtype),
        engine=default_engine if job.generate.engine == "auto" else job.generate.engine,
    )
