"""Does one job's units in this process, between its stages and its files in the store."""

import contextlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import pyarrow as pa

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.metrics.evaluation import evaluation_metrics
from rollq.pipeline.metrics.statistics import rollout_metrics
from rollq.pipeline.stages.job_stages import JobStages
from rollq.pipeline.stages.reward import check_failures
from rollq.pipeline.training.trainer import LocalTrainer, StartOver, Trainer
from rollq.schemas.metrics import check_metrics
from rollq.schemas.report import Report
from rollq.schemas.rollouts import check_batch
from rollq.workers.faults import Corrupt
from rollq.workers.plan.planner import needs_unpublished, sampling_version, units_of, version_of
from rollq.workers.plan.state import JobState, Manifest, Record, StepRecord, Unit
from rollq.workers.settings import cache_folder
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.version_store import Published, VersionStore

if TYPE_CHECKING:
    from rollq.pipeline.stages.generate import Later

Result = TypeVar("Result")
# Gives the trainer for a job's id and inputs, on a worker that has ranks.
Ranks = Callable[[str, Inputs], Trainer]


class JobWork(contextlib.ExitStack):
    def __init__(
        self, job_store: JobStore, state: JobState, runs_policy: bool, ranks: Ranks | None = None
    ) -> None:
        super().__init__()
        self._job_store = job_store
        inputs = self.enter_context(job_store.inputs(state, weights=runs_policy))
        self.job = inputs.job
        if runs_policy:
            self.versions = self.enter_context(VersionStore(job_store, cache_folder()))
        self.stages = self.enter_context(JobStages(inputs))
        self._trainer = ranks(state.id, inputs) if ranks else LocalTrainer(self.stages)
        # The step that the optimiser here has last been through.
        self._trained: StepRecord | None = None
        # While it writes those weights, they must stay as they are.
        self.publisher: threading.Thread | None = None
        self.callback(self.drop_training_state)

    def batch(
        self, state: JobState, unit: Unit, sources: list[pa.Table], report: Report, later: "Later"
    ) -> pa.Table:
        if unit.stage == "reward":
            return self.stages.reward(sources[0], report)
        if needs_unpublished(state, unit) and not self.is_trained_to(state.step):
            self._caught_up(state, report, lambda: None)
        version = self.versions.version(state, version_of(state, unit))
        if unit.stage == "generate":
            is_eval = unit.kind == "eval"
            batch = self.stages.generate(unit.step, unit.batch, version, report, is_eval, later)
        else:
            batch = self.stages.logprob(sources[0], version, report)
        report.load_bytes = self.versions.take_read_bytes()
        return batch

    def step(
        self, state: JobState, unit: Unit, fence: str, rollouts: pa.Table, report: Report
    ) -> StepRecord:
        """Trains on the next step, and writes its rollouts to the store."""
        step, reports = unit.step, _reports_before(state, unit)
        report.warnings |= check_failures(reports, self.job)
        trained = self._caught_up(
            state, report, lambda: self._trainer.update(rollouts, report, state.steps)
        )
        check_batch(trained, "update", self.job)
        metrics = rollout_metrics(trained, self.job, reports) | report.metrics
        check_metrics(metrics, self.job)
        stored = self._job_store.write_rollouts(step, fence, trained)
        record = StepRecord(
            step=step, fence=fence, rollouts=stored, metrics=metrics, planned_steps=state.steps
        )
        self._mark_trained(record)
        return record

    def version(self, state: JobState, fence: str, report: Report) -> Callable[[], Published]:
        """Returns what publishes the last step's version, which `publisher` may call."""
        save = self._caught_up(state, report, self._trainer.copy_weights)
        return lambda: self.versions.publish(state, fence, save)

    def finish_publishing(self) -> None:
        if self.publisher:
            self.publisher.join()

    def evaluation(
        self, state: JobState, unit: Unit, fence: str, rollouts: pa.Table, report: Report
    ) -> Record:
        report.warnings |= check_failures(_reports_before(state, unit), self.job)
        stored = self._job_store.write_rollouts(unit.step, fence, rollouts)
        metrics = evaluation_metrics(rollouts, self.job)
        return Record(step=unit.step, fence=fence, rollouts=stored, metrics=metrics)

    def checkpoint(self, state: JobState, fence: str, report: Report) -> Manifest:
        job_store, save = self._job_store, self._trainer.save_checkpoint
        manifest = self._caught_up(
            state, report, lambda: job_store.write_folder("checkpoints", state.step, fence, save)
        )
        self._mark_trained(state.records[state.step])
        steps = range(max(1, sampling_version(state, state.step + 1)), state.step + 1)
        for folder in {manifest.folder}.union(*(state.records[n].version_folders for n in steps)):
            job_store.flush(folder)
        return manifest

    def is_trained_to(self, step: int) -> bool:
        return self._trained is not None and self._trained.step == step

    def drop_training_state(self) -> None:
        """For weights that hold an update, or part of one, that the ledger does not."""
        self.finish_publishing()
        self._trainer.stop()
        self._trained = None

    def _caught_up(self, state: JobState, report: Report, work: Callable[[], Result]) -> Result:
        self.finish_publishing()
        while True:
            try:
                self._catch_up(state, report)
                return work()
            except BaseException as error:
                # It may hold half an update.
                self.drop_training_state()
                if not isinstance(error, StartOver):
                    raise

    def _catch_up(self, state: JobState, report: Report) -> None:
        """Brings the optimiser to the last finished step, from a checkpoint and by replay."""
        # After the ledger went back, the step that is held may not be in it.
        is_astray = (held := self._trained) and (
            held.step > state.step
            or self._job_store.read_record(state, held.step).fence != held.fence
        )
        if is_astray or not self._trainer.is_alive:
            self.drop_training_state()
        done = self._load_checkpoint(state, self._trained.step if self._trained else 0, report)
        for step in range(done + 1, state.step + 1):
            record = self._job_store.read_record(state, step)
            self._trainer.update(
                self._job_store.read_rollouts(record), Report(), record.planned_steps
            )
            self._mark_trained(record)

    def _load_checkpoint(self, state: JobState, done: int, report: Report) -> int:
        """Loads the latest whole one after step `done`, and returns the step that is then held."""
        for step in sorted((step for step in state.checkpoints if step > done), reverse=True):
            try:
                with self._job_store.open(state.checkpoints[step].manifest) as folder:
                    self._trainer.load_checkpoint(folder)
            except Corrupt as error:
                if step == state.first_step:
                    raise
                report.warnings[f"checkpoint_{step}"] = f"{error} Its steps were replayed instead."
                continue
            self._mark_trained(self._job_store.read_record(state, step))
            return step
        return done

    def _mark_trained(self, record: StepRecord) -> None:
        self._trained = record
        self._trainer.mark_trained(record.fence)


def _reports_before(state: JobState, unit: Unit) -> list[Report]:
    entries = [state.units[other.key] for other in units_of(state, unit.step, unit.kind)]
    return [entry.report for entry in entries if entry.report]
