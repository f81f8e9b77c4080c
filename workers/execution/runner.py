"""Claims a unit, does it and commits it. The Celery and the inline driver both run this."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from rollq.pipeline.metrics.measuring import measured
from rollq.pipeline.system.progress import counting_for
from rollq.schemas.errors import RewardFailing
from rollq.schemas.report import Report
from rollq.schemas.rollouts import check_batch, response_lengths
from rollq.schemas.sections.section import EngineName
from rollq.workers.execution.batches import read_inputs, write_output
from rollq.workers.execution.claims import Claim
from rollq.workers.execution.loaded_job import LoadedJob
from rollq.workers.execution.loaded_jobs import LoadedJobs
from rollq.workers.execution.outcomes import Outcomes
from rollq.workers.execution.peers import Peers
from rollq.workers.execution.standing import Standing
from rollq.workers.faults import Outage
from rollq.workers.ledger.ledger import Ledger, UnknownJob
from rollq.workers.lifecycle.archive import archive, reconcile
from rollq.workers.lifecycle.chain import copy_start
from rollq.workers.plan import claiming, committing, control
from rollq.workers.plan.leases import DEFAULT_LEASE_SECONDS, tick_seconds
from rollq.workers.plan.planner import claimed, version_of
from rollq.workers.plan.records import Manifest
from rollq.workers.plan.state import JobState, Runtime
from rollq.workers.plan.units import Unit
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store
from rollq.workers.store.version_store import Published

# Not at run time, so that a reward worker never loads torch.
if TYPE_CHECKING:
    from rollq.pipeline.stages.generate import GenerateStage

logger = logging.getLogger(__name__)

# How often the ledger is asked for more units, while an engine has room for them.
LOOK_FOR_MORE_SECONDS = 0.5

# Commits the result of a unit, and returns whether the ledger accepted it. That of a version
# only starts the publishing, and always returns True.
Commit = Callable[[], bool]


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
        self._publishes_in_background = peers is not None
        self.peers = peers or Peers()
        self.standing = Standing(tick_seconds(lease_seconds))
        self.outcomes = Outcomes(ledger, store, worker, self.peers, self.standing, is_broken)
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
        # Locked while a unit runs, and by whoever else unloads a job.
        self.busy = threading.Lock()

    def run(self, job_id: str, unit: Unit) -> None:
        """Claims the unit and runs it, if it is there to be claimed. Errors go to the ledger."""
        with self.busy:
            if not self._claim(job_id, unit):
                return
            try:
                is_committed = True
                while is_committed and self.claims:
                    self.peers.wake(job_id)
                    is_committed = self._run_oldest()
                    if self.is_leaving:
                        break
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
        except Exception as error:
            self.outcomes.record_failure_to_start(job_id, error)
            return False
        is_taken = self._ledger.change(
            job_id, control.take_optimiser, self.worker, runtime, self.lease_seconds
        )
        if is_taken:
            self.held_job = job_id
        return self.held_job == job_id

    def _claim(self, job_id: str, unit: Unit) -> bool:
        """Adds the unit to this worker's claims, if it is there to be claimed."""
        claim = Claim(job_id, unit)
        is_claimed = self._ledger.change(
            job_id, claiming.claim, unit, self.worker, claim.fence, self.lease_seconds
        )
        if is_claimed:
            self.claims = [*self.claims, claim]
        return is_claimed

    def _run_oldest(self) -> bool:
        """Runs the oldest claimed unit, and returns whether it committed.

        Its claim stays in the list only if it is interrupted.
        """
        claim = self.claims[0]
        is_committed = False
        weights_match_ledger = False
        try:
            is_committed = self._attempt(self._ledger.read(claim.job_id), claim)
            weights_match_ledger = is_committed
        except Exception as error:
            # That error is raised before the weights are touched, and they are about to be saved.
            weights_match_ledger = isinstance(error, RewardFailing)
            self.outcomes.record_failure(claim, error)
        finally:
            uses_optimiser = claim.unit.stage == "update" and claim.unit.kind != "eval"
            loaded = self.jobs.get(claim.job_id)
            if loaded and uses_optimiser and not weights_match_ledger:
                loaded.optimiser.drop_training_state()
        self.claims = self.claims[1:]
        return is_committed

    def _hand_back_claims(self) -> None:
        unfinished = self.claims
        self.claims = []
        for claim in unfinished:
            self._ledger.change(claim.job_id, claiming.hand_back, claim.unit, claim.fence)

    def _attempt(self, state: JobState, claim: Claim) -> bool:
        """Computes the unit and commits it, and returns whether the ledger accepted it."""
        if not claimed(state, claim.unit, claim.fence):
            return False  # The job ended, or went on without this worker, just after the claim.
        claim.timeout_seconds = state.unit.timeout_seconds
        claim.is_served_as_update = state.served_as(claim.unit.stage) == "update"
        with measured() as report, counting_for(claim.progress):
            try:
                claim.is_computing = True
                commit = self._compute(state, claim, report)
            finally:
                claim.is_computing = False
        logger.info("%s %s took %.2f s", state.id, claim.unit.key, report.seconds)
        is_committed = commit()
        if is_committed and claim.unit.kind != "version":
            self.outcomes.record_success(state, claim.unit, report)
        return is_committed

    def _compute(self, state: JobState, claim: Claim, report: Report) -> Commit:
        """Writes the unit's output under its fence, and returns what commits it."""
        unit = claim.unit
        fence = claim.fence
        change = self._ledger.change
        if state.lacks_model:
            model = copy_start(self._ledger, self._store, state, fence, report)
            return functools.partial(self._commit_start, claim, model, report)

        loaded = self.jobs.use(state, unit, self.held_job)
        batches = read_inputs(self._ledger, state, unit, loaded.job)

        if unit.stage != "update":
            given = batches[0] if batches else None
            batch = self._run_stage(loaded, state, unit, batches, report)
            check_batch(batch, unit.stage, loaded.job)
            self.outcomes.check_scores(state, unit, report)
            write_output(self._ledger, state.id, fence, batch, given)
            return functools.partial(self._commit_batch, claim, report)

        if unit.kind == "version":
            save = loaded.optimiser.copy_weights(state, report)
            publish = functools.partial(loaded.versions.publish, state, fence, save)
            return functools.partial(self._start_publishing, state, claim, publish, report)

        if unit.kind == "checkpoint":
            saved = loaded.optimiser.write_checkpoint(state, fence, report)
            return lambda: change(
                state.id, committing.commit_checkpoint, unit, fence, saved, report
            )

        rollouts = pa.concat_tables(batches)
        if unit.kind == "eval":
            evaluation = loaded.gather_evaluation(state, unit, fence, rollouts, report)
            return lambda: change(state.id, committing.commit_evaluation, evaluation, report)

        record = loaded.optimiser.train_step(state, unit, fence, rollouts, report)
        tokens = int(response_lengths(rollouts).sum())
        unshared = self.peers.unshared_stages(state)
        return lambda: change(state.id, committing.commit_step, record, report, tokens, unshared)

    def _run_stage(
        self, loaded: LoadedJob, state: JobState, unit: Unit, inputs: list[pa.Table], report: Report
    ) -> pa.Table:
        """Runs a generate, reward or logprob unit, and returns its batch."""
        if unit.stage == "reward":
            return loaded.reward(inputs[0], report)
        if state.is_fused(unit):
            return loaded.optimiser.add_batch(state, inputs[0], report)
        is_evaluation = unit.kind == "eval"
        if unit.stage not in state.loading_stages:
            number = version_of(state, unit)
            return loaded.demonstrations(unit.step, unit.batch, number, report, is_evaluation)
        version = loaded.version_for(state, unit, report)
        if unit.stage == "logprob":
            batch = loaded.logprob(inputs[0], version, report)
        else:
            stage = loaded.sampling()
            rates = loaded.solved.rates_after(state, version.number)
            stage.begin(unit.step, unit.batch, version, report, is_evaluation, rates)
            batch = self._sample(stage, state.id, unit, report)
        report.load_bytes = loaded.versions.take_read_bytes()
        return batch

    def _sample(
        self, stage: "GenerateStage[Any, Any]", job_id: str, unit: Unit, report: Report
    ) -> pa.Table:
        """Polls the stage for a unit's batch, and meanwhile claims more for an engine with room."""
        next_look = 0.0
        batch = None
        while batch is None:
            if time.monotonic() >= next_look:
                while stage.wants_more and (later := self._claim_alike(job_id, unit)):
                    stage.add(later.step, later.batch)
                next_look = time.monotonic() + LOOK_FOR_MORE_SECONDS
            batch = stage.poll(report)
        return batch

    def _commit_batch(self, claim: Claim, report: Report) -> bool:
        is_committed = self._ledger.change(
            claim.job_id, committing.commit_batch, claim.unit, claim.fence, report
        )
        if not is_committed:
            self._ledger.drop_batch(claim.job_id, claim.fence)
        return is_committed

    def _commit_start(self, claim: Claim, model: Manifest, report: Report) -> bool:
        job_id = claim.job_id
        change = self._ledger.change
        is_committed = change(job_id, committing.commit_start, claim.fence, model, report)
        # At once, as the further nodes of a worker find the model through the store's state.
        archive(self._ledger, JobStore(self._store, job_id), job_id)
        return is_committed

    def _claim_alike(self, job_id: str, running: Unit) -> Unit | None:
        """Claims one more unit that the running one's engine can sample, if there is one."""
        while unit := self._ledger.change(job_id, claiming.find_alike, running, self.worker):
            if self._claim(job_id, unit):
                return unit
        return None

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
                self.peers.wake(state.id)

        loaded = self.jobs.get(state.id)
        if self._publishes_in_background and loaded:
            self.publishing = claim
            loaded.optimiser.publisher = threading.Thread(target=in_background, daemon=True)
            loaded.optimiser.publisher.start()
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
            with counting_for(claim.progress):
                version, delta, stored_bytes = publish()
            report.seconds += time.perf_counter() - started
            report.metrics = {"update/publish_bytes": stored_bytes}
            self._ledger.change(
                state.id, committing.commit_version, record, claim.fence, version, delta, report
            )
            self.outcomes.record_success(state, claim.unit, report)
        except Exception as error:
            self.outcomes.record_failure(claim, error)


def _resolve_runtime(job_store: JobStore, state: JobState, default_engine: EngineName) -> Runtime:
    """Returns the settings that depend on the device, with what `auto` means on this worker."""
    from rollq.pipeline.models.devices import resolve_dtype, resolve_micro_batch_tokens

    job = job_store.read_job(state)
    return Runtime(
        dtype=resolve_dtype(job.model.dtype),
        engine=default_engine if job.generate.engine == "auto" else job.generate.engine,
        micro_batch_tokens=resolve_micro_batch_tokens(job.train.micro_batch_tokens),
    )
