"""A job as a worker has it loaded: its stages, on its inputs and versions from the store."""

import contextlib
from collections.abc import Callable

import pyarrow as pa

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.metrics.evaluation import check_pass_threshold, evaluation_metrics
from rollq.pipeline.metrics.statistics import histograms_of
from rollq.pipeline.metrics.symptoms import STEPS_TO_RISE
from rollq.pipeline.stages.job_stages import JobStages
from rollq.pipeline.stages.unscored import check_failures
from rollq.pipeline.training.trainer import LocalTrainer, Trainer
from rollq.pipeline.versions import Version
from rollq.schemas.report import Report
from rollq.workers.execution.held_optimiser import HeldOptimiser
from rollq.workers.execution.solved import Solved
from rollq.workers.plan.planner import needs_unpublished, reports_of, version_of
from rollq.workers.plan.records import Record
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Unit
from rollq.workers.settings import cache_folder
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.version_store import VersionStore

# Gives the trainer for a job's id and inputs, on a worker that has ranks.
Ranks = Callable[[str, Inputs], Trainer]


class LoadedJob(JobStages):
    """One job's stages, versions and optimiser in this process. `close` frees them."""

    def __init__(
        self, job_store: JobStore, state: JobState, *, runs_policy: bool, ranks: Ranks | None = None
    ) -> None:
        with contextlib.ExitStack() as files:
            inputs = files.enter_context(job_store.inputs(state, weights=runs_policy))
            super().__init__(inputs)
            self.enter_context(files.pop_all())
        self._job_store = job_store
        self.job = inputs.job
        self.solved = Solved(job_store, inputs)
        if runs_policy:
            self.versions = self.enter_context(VersionStore(job_store, cache_folder()))
        trainer = ranks(state.id, inputs) if ranks else LocalTrainer(self)
        self.optimiser = HeldOptimiser(job_store, self.job, self.rows, self.solved, trainer)
        self.callback(self.optimiser.drop_training_state)

    def version_for(self, state: JobState, unit: Unit, report: Report) -> Version:
        """Returns the version that a generate or logprob unit runs."""
        if needs_unpublished(state, unit):
            # Only the optimiser can give its weights.
            self.optimiser.catch_up(state, report)
        return self.versions.version(state, version_of(state, unit))

    def gather_evaluation(
        self, state: JobState, unit: Unit, fence: str, rollouts: pa.Table, report: Report
    ) -> Record:
        """Writes an evaluation's rollouts to the store, and returns its record."""
        report.warnings |= check_failures(reports_of(state, unit.step, "eval"), self.job)
        # Early on, a policy may just have yet to get there.
        if unit.step - state.first_step >= min(STEPS_TO_RISE, (state.steps - state.first_step) / 2):
            is_last = unit.step == state.steps
            report.warnings |= check_pass_threshold(rollouts, self.job, is_last=is_last)
        stored = self._job_store.write_rollouts(unit.step, fence, rollouts, self.rows)
        return Record(
            step=unit.step,
            fence=fence,
            rollouts=stored,
            metrics=evaluation_metrics(rollouts, self.job),
            histograms=histograms_of(rollouts),
        )
