"""Does one job's units in this process, between its stages and its files in the store."""

import contextlib

import pyarrow as pa

from rollq.pipeline.evaluation import evaluation_metrics
from rollq.pipeline.report import Report
from rollq.pipeline.stages.held import HeldStages
from rollq.pipeline.stages.reward import check_failures
from rollq.pipeline.statistics import rollout_metrics
from rollq.pipeline.versions import START
from rollq.schemas.metrics import check_metrics
from rollq.schemas.rollouts import check_batch
from rollq.workers.faults import Corrupt
from rollq.workers.job_store import JobStore
from rollq.workers.planner import sampling_version, units_of, version_of
from rollq.workers.state import JobState, Manifest, Record, StepRecord, Unit


class JobWork(contextlib.ExitStack):
    def __init__(self, files: JobStore, state: JobState, runs_policy: bool) -> None:
        super().__init__()
        self._files = files
        inputs = self.enter_context(files.inputs(state, weights=runs_policy))
        self.job = inputs.job
        self.stages = self.enter_context(HeldStages(inputs))
        # The step that the optimiser here has last been through.
        self._trained: StepRecord | None = None

    def batch(
        self, state: JobState, unit: Unit, sources: list[pa.Table], report: Report
    ) -> pa.Table:
        if unit.stage == "reward":
            return self.stages.reward(sources[0], report)
        number = version_of(state, unit)
        version = self._files.version(number, state.records[number].version) if number else START
        if unit.stage == "generate":
            return self.stages.generate(unit.step, unit.batch, version, report, unit.kind == "eval")
        return self.stages.logprob(sources[0], version, report)

    def step(
        self, state: JobState, unit: Unit, token: str, rollouts: pa.Table, report: Report
    ) -> StepRecord:
        """Trains on the next step, and writes its version and its rollouts to the store."""
        step, reports = unit.step, _reports_before(state, unit)
        report.warnings |= check_failures(reports, self.job)
        self._catch_up(state, report)
        rollouts = self.stages.training()(rollouts, report, state.steps)
        check_batch(rollouts, "update", self.job)
        metrics = rollout_metrics(rollouts, self.job, reports) | report.metrics
        check_metrics(metrics, self.job)
        record = StepRecord(
            step=step,
            token=token,
            version=self._files.write_folder(
                "versions", step, token, self.stages.models.save_trained
            ),
            rollouts=self._files.write_rollouts(step, token, rollouts),
            metrics=metrics,
            planned_steps=state.steps,
        )
        self._mark_trained(record)
        return record

    def evaluation(
        self, state: JobState, unit: Unit, token: str, rollouts: pa.Table, report: Report
    ) -> Record:
        report.warnings |= check_failures(_reports_before(state, unit), self.job)
        stored = self._files.write_rollouts(unit.step, token, rollouts)
        metrics = evaluation_metrics(rollouts, self.job)
        return Record(step=unit.step, token=token, rollouts=stored, metrics=metrics)

    def checkpoint(self, state: JobState, token: str, report: Report) -> Manifest:
        from rollq.pipeline.checkpoint import save_checkpoint

        self._catch_up(state, report)
        stage = self.stages.training()
        manifest = self._files.write_folder(
            "checkpoints", state.step, token, lambda folder: save_checkpoint(stage, folder)
        )
        self._mark_trained(state.records[state.step])
        self._files.flush(manifest.folder)
        for step in range(max(1, sampling_version(state, state.step + 1)), state.step + 1):
            self._files.flush(state.records[step].version.folder)
        return manifest

    def is_trained_to(self, step: int) -> bool:
        return self._trained is not None and self._trained.step == step

    def drop_training_state(self) -> None:
        """For weights that hold an update, or part of one, that the ledger does not."""
        self.stages.stop_training()
        self._trained = None

    def _catch_up(self, state: JobState, report: Report) -> None:
        """Brings the optimiser to the last finished step, from a checkpoint and by replay."""
        if (held := self._trained) and (
            held.step > state.step or self._files.read_record(state, held.step).token != held.token
        ):
            self.drop_training_state()  # The ledger went back, and that step is not in it.
        done = self._load_checkpoint(state, self._trained.step if self._trained else 0, report)
        for step in range(done + 1, state.step + 1):
            record = self._files.read_record(state, step)
            self.stages.training()(
                self._files.read_rollouts(record), Report(), record.planned_steps
            )
            self._mark_trained(record)

    def _load_checkpoint(self, state: JobState, done: int, report: Report) -> int:
        """Loads the latest whole one after step `done`, and returns the step that is then held."""
        from rollq.pipeline.checkpoint import load_checkpoint

        for step in sorted((step for step in state.checkpoints if step > done), reverse=True):
            try:
                with self._files.open(state.checkpoints[step].manifest) as folder:
                    load_checkpoint(self.stages.training(), folder)
            except Corrupt as error:
                if step == state.first_step:
                    raise
                report.warnings[f"checkpoint_{step}"] = f"{error} Its steps were replayed instead."
                continue
            self._mark_trained(self._files.read_record(state, step))
            return step
        return done

    def _mark_trained(self, record: StepRecord) -> None:
        self._trained = record
        self.stages.models.mark_trained(self._files.version(record.step, record.version).checksum)


def _reports_before(state: JobState, unit: Unit) -> list[Report]:
    entries = [state.units[other.key] for other in units_of(state, unit.step, unit.kind)]
    return [entry.report for entry in entries if entry.report]
