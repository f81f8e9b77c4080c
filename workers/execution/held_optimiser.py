"""Does the units that need a job's optimiser, after bringing that up to the ledger's step."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

import pyarrow as pa

from rollq.pipeline.data.job_rows import JobRows
from rollq.pipeline.metrics.finite import check_some_are_finite
from rollq.pipeline.metrics.statistics import histograms_of, rollout_metrics
from rollq.pipeline.stages.unscored import check_failures, check_for_scores
from rollq.pipeline.training.trainer import StartOver, Trainer
from rollq.pipeline.versions import Save
from rollq.schemas.job import Job
from rollq.schemas.metrics import check_metrics
from rollq.schemas.report import Report
from rollq.schemas.rollouts import check_batch
from rollq.schemas.token_columns import arrays_of
from rollq.workers.execution.solved import Solved
from rollq.workers.faults import Corrupt
from rollq.workers.plan.planner import reports_of, sampling_version
from rollq.workers.plan.records import Manifest, StepRecord
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Unit
from rollq.workers.store.job_store import JobStore

Result = TypeVar("Result")


class HeldOptimiser:
    """A job's trainer, with how far it has got. It catches up from the store when it is behind."""

    def __init__(
        self, job_store: JobStore, job: Job, rows: JobRows, solved: Solved, trainer: Trainer
    ) -> None:
        self._job_store = job_store
        self._job = job
        self._rows = rows
        self._solved = solved
        self._trainer = trainer
        # The step that the optimiser here has last been through.
        self._trained: StepRecord | None = None
        # The thread that publishes that step's version. Meanwhile the weights must not change.
        self.publisher: threading.Thread | None = None

    def catch_up(self, state: JobState, report: Report) -> None:
        """Brings the trained weights to the last finished step, unless they are there."""
        if not self.is_trained_to(state.step):
            self._run_when_caught_up(state, report, lambda: None)

    def add_batch(self, state: JobState, batch: pa.Table, report: Report) -> pa.Table:
        """Runs a logprob unit of the fused plan, which in training adds to the gradient."""
        scored = self._run_when_caught_up(
            state, report, lambda: self._trainer.add_batch(batch, report)
        )
        check_some_are_finite(arrays_of(scored["logprobs"]))
        return scored

    def train_step(
        self, state: JobState, unit: Unit, fence: str, rollouts: pa.Table, report: Report
    ) -> StepRecord:
        """Trains on the next step, and writes its rollouts to the store."""
        step = unit.step
        reports = reports_of(state, step)
        report.warnings |= check_failures(reports, self._job)
        earlier_steps = range(state.step, state.first_step, -1)
        earlier = (self._job_store.read_record(state, done).metrics for done in earlier_steps)
        check_for_scores(rollouts, earlier, self._job)
        trained = self._run_when_caught_up(
            state, report, lambda: self._trainer.update(rollouts, report, state.steps)
        )
        check_batch(trained, "update", self._job)
        pass_rates, of_resting = self._solved.write(state, fence, trained)
        metrics = rollout_metrics(trained, self._job, reports) | report.metrics | of_resting
        check_metrics(metrics, self._job)
        stored = self._job_store.write_rollouts(step, fence, trained, self._rows)
        record = StepRecord(
            step=step,
            fence=fence,
            rollouts=stored,
            metrics=metrics,
            histograms=histograms_of(trained),
            planned_steps=state.steps,
            pass_rates=pass_rates,
        )
        self._mark_trained(record)
        return record

    def copy_weights(self, state: JobState, report: Report) -> Save:
        """Copies the last step's weights, and returns what writes them, from any thread."""
        return self._run_when_caught_up(state, report, self._trainer.copy_weights)

    def finish_publishing(self) -> None:
        """Waits for the thread that publishes a version, if there is one."""
        if self.publisher:
            self.publisher.join()

    def write_checkpoint(self, state: JobState, fence: str, report: Report) -> Manifest:
        """Writes the state of training after the last step to the store, to outlast a crash."""
        job_store = self._job_store
        started = time.monotonic()

        def write() -> Manifest:
            # Checkpoints are spaced by their cost, of which a replay before one is no part.
            report.load_seconds = time.monotonic() - started
            save = self._trainer.save_checkpoint
            return job_store.write_folder("checkpoints", state.step, fence, save)

        manifest = self._run_when_caught_up(state, report, write)
        # Going on from it also takes the versions that sample the next steps.
        folders = {manifest.folder}
        oldest = max(1, sampling_version(state, state.step + 1))
        for step in range(oldest, state.step + 1):
            folders.update(state.records[step].version_folders)
        for folder in folders:
            job_store.flush(folder)
        return manifest

    def is_trained_to(self, step: int) -> bool:
        """Returns whether the optimiser here has been through this step and no later one."""
        return self._trained is not None and self._trained.step == step

    def drop_training_state(self) -> None:
        """Drops the optimiser and its weights, as after an update that the ledger lacks."""
        self.finish_publishing()
        self._trainer.stop()
        self._trained = None

    def _run_when_caught_up(
        self, state: JobState, report: Report, work: Callable[[], Result]
    ) -> Result:
        """Brings the optimiser up to date and then calls `work`, both again after a StartOver."""
        self.finish_publishing()
        while True:
            try:
                self._catch_up(state, report)
                return work()
            except BaseException as error:
                # The weights may have half an update in them.
                self.drop_training_state()
                if not isinstance(error, StartOver):
                    raise

    def _catch_up(self, state: JobState, report: Report) -> None:
        """Brings the optimiser to the last finished step, from a checkpoint and by replay."""
        if self._is_astray(state) or not self._trainer.is_alive:
            self.drop_training_state()
        trained_step = self._trained.step if self._trained else 0
        done = self._load_checkpoint(state, trained_step, report)
        for step in range(done + 1, state.step + 1):
            record = self._job_store.read_record(state, step)
            self._trainer.update(self._job_store.read_batch(record), Report(), record.planned_steps)
            self._mark_trained(record)

    def _is_astray(self, state: JobState) -> bool:
        """Returns whether the step trained here is not in the ledger, as after that went back."""
        trained = self._trained
        if trained is None:
            return False
        if trained.step > state.step:
            return True
        return self._job_store.read_record(state, trained.step).fence != trained.fence

    def _load_checkpoint(self, state: JobState, done: int, report: Report) -> int:
        """Loads the latest sound checkpoint after step `done`, and returns the step reached."""
        later_steps = [step for step in state.checkpoints if step > done]
        for step in sorted(later_steps, reverse=True):
            try:
                with self._job_store.open(state.checkpoints[step].manifest) as folder:
                    self._trainer.load_checkpoint(folder)
            except Corrupt as error:
                if step == state.first_step:
                    raise  # A branch has no earlier steps to replay.
                report.warnings[f"checkpoint_{step}"] = f"{error} Its steps were replayed instead."
                continue
            self._mark_trained(self._job_store.read_record(state, step))
            return step
        return done

    def _mark_trained(self, record: StepRecord) -> None:
        self._trained = record
        self._trainer.mark_trained(record.fence)
