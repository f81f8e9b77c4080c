"""Starts a job from another's checkpoint. It gets its own copy, so the other may be removed."""

import contextlib
import functools
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from rollq.pipeline.inputs import TRAIN_FILE, Inputs
from rollq.pipeline.preflight.check_model import Review
from rollq.pipeline.preflight.gather import check_and_resolve, gather_inputs
from rollq.pipeline.preflight.sharing import ALONE, Checks, link_or_copy
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from rollq.schemas.sections.algorithms.own import OwnConfig
from rollq.workers.faults import Corrupt
from rollq.workers.lifecycle.branch_settings import (
    check_same_files,
    check_same_model,
    with_settings_of,
)
from rollq.workers.plan.records import Checkpoint
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.scratch import scratch_folder
from rollq.workers.store.version_store import VersionStore


class Branch:
    """The checkpoint of a parent job from which a new job is to start.

    If the parent has kept only the weights of that step, a checkpoint is made of those. With
    `new_files` the data and code are read afresh, and else they are the parent's.
    """

    def __init__(
        self,
        parent_store: JobStore,
        parent: JobState,
        step: int | Literal["best"],
        *,
        new_files: bool,
    ) -> None:
        if step == "best":
            step = _best_step(parent)
        usable = {*parent.checkpoints, *parent.marked_steps.intersection(parent.kept_steps)}
        if step not in usable:
            kept = ", ".join(map(str, sorted(usable))) or "none yet"
            raise InputError(
                f"--from: {parent.id} has no checkpoint at step {step}. It has: {kept}. Pausing "
                "a job makes one, and checkpoint.keep_every keeps more."
            )
        self._parent_store = parent_store
        self._parent = parent
        self._step = step
        self._new_files = new_files
        self._checkpoint = parent.checkpoints.get(step)
        self._open_inputs: Inputs | None = None
        self.parent_id = parent.id
        self.parent_job = parent_store.read_job(parent)

    @contextlib.contextmanager
    def inherited(self) -> Iterator[Inputs]:
        """Yields the parent's inputs, which are fetched only once for all jobs within the block."""
        if self._open_inputs:
            yield self._open_inputs
            return
        with self._parent_store.inputs(self._parent) as self._open_inputs:
            try:
                yield self._open_inputs
            finally:
                self._open_inputs = None

    def gather(
        self, job: Job, folder: Path, review: Review | None = None, checks: Checks = ALONE
    ) -> Job:
        """Checks the new job, writes its inputs into the folder, and returns it resolved.

        With shared checks, the folder gets links to what is `inherited`.
        """
        parent = self.parent_job
        if self._new_files:
            job = with_settings_of(parent, job)
        self._check(job)
        # The prompts go on where the parent's stopped, even if a step takes more or fewer of them.
        gap = self._step * (parent.train.prompts_per_step - job.train.prompts_per_step)
        model = parent.model.model_dump(exclude={"head_dtype"})
        job = job.replace(model=model, data={"offset": parent.data.offset + gap})
        with self.inherited() as inherited:
            if self._new_files:
                job = gather_inputs(
                    job, folder, policy_from=inherited, review=review, checks=checks
                )
            else:
                copy = link_or_copy if checks.are_shared else shutil.copyfile
                shutil.copytree(inherited.folder, folder, copy_function=copy, dirs_exist_ok=True)
                job = check_and_resolve(
                    Inputs(job, folder), is_branch=True, review=review, checks=checks
                )
        self._check_length(job)
        return job

    def start(self, state: JobState, job_store: JobStore) -> None:
        """Moves the new job's state to the parent's step, and copies what it needs from there."""
        step = self._step
        state.parent = f"{self._parent.id}@{step}"
        state.step = state.first_step = state.archived_step = state.tracking.step = step
        try:
            checkpoint = self._copy_checkpoint(state, job_store)
            self._copy_versions(state, job_store)
        except Corrupt as error:
            if self._parent.is_active and not (self._checkpoint and self._checkpoint.permanent):
                raise InputError(
                    f"--from: {self._parent.id} has moved on from that checkpoint. Pause it first."
                ) from error
            raise
        # Permanent, as the steps before it are not there to be replayed.
        state.checkpoints = {step: checkpoint.model_copy(update={"permanent": True})}

    def _copy_checkpoint(self, state: JobState, job_store: JobStore) -> Checkpoint:
        """Copies the parent's checkpoint, or makes one of its version and says what that lacks."""
        if self._checkpoint:
            job_store.copy_folder(self._parent_store, self._checkpoint.manifest)
            return self._checkpoint
        from rollq.pipeline.training.from_version import write_checkpoint_of

        parent = self._parent
        record = self._parent_store.read_record(parent, self._step)
        with (
            self._parent_store.inputs(parent, weights=False) as inputs,
            scratch_folder() as cache,
            VersionStore(self._parent_store, cache) as versions,
            versions.open(parent, self._step) as version,
        ):
            save = functools.partial(write_checkpoint_of, inputs, version)
            manifest = job_store.write_folder("checkpoints", self._step, record.fence, save)
        job_store.flush(manifest.folder)
        state.warnings["weights_only"] = self._on_what_is_lost()
        return Checkpoint(manifest=manifest, versions=record.version_folders)

    def _on_what_is_lost(self) -> str:
        job = self.parent_job
        lost = ["AdamW's moments"]
        if job.model.dtype != "float32":
            lost.append("the master weights' digits beyond bfloat16")
        if job.algorithm.critic_rate is not None:
            lost.append("the critic, with any adapted beta")
        if isinstance(job.algorithm, OwnConfig):
            lost.append("the algorithm's `state`")
        return (
            f"--from: {self._parent.id} has the weights of step {self._step}, but no checkpoint. "
            f"These start afresh: {'; '.join(lost)}. To keep them next time, set "
            "checkpoint.keep_every to eval.every."
        )

    def _copy_versions(self, state: JobState, job_store: JobStore) -> None:
        """Copies the versions that sample the next steps, and those that their deltas build on."""
        oldest_needed = max(1, self._step - self._most_staleness)
        folders = self._parent_store.read_record(self._parent, oldest_needed).version_folders
        snapshot_step = oldest_needed + 1 - len(folders)
        for step in range(snapshot_step, self._step + 1):
            record = self._parent_store.read_record(self._parent, step)
            job_store.copy_folder(self._parent_store, record.stored_version)
            if record.pass_rates and self._has_same_rows(job_store):
                job_store.copy_folder(self._parent_store, record.pass_rates)
            else:
                record = record.model_copy(update={"pass_rates": None})
            state.records[step] = record
            job_store.write_record(record)

    def _has_same_rows(self, job_store: JobStore) -> bool:
        """Says whether the new job's rows have the numbers that they have in the parent."""
        if not self._new_files:
            return True
        own, parents = job_store.read_input_checksums(), self._parent_store.read_input_checksums()
        return own[TRAIN_FILE] == parents[TRAIN_FILE]

    @property
    def _most_staleness(self) -> int:
        """How many versions before the step's own the parent has kept with it."""
        return self._parent.staleness if self._checkpoint else 0

    def _check_length(self, job: Job) -> None:
        if job.train.epochs is None and job.train.steps <= self._step:
            raise InputError(
                f"train.steps: a branch counts on from step {self._step}, so set it higher."
            )

    def _check(self, job: Job) -> None:
        """Refuses a job that cannot go on from the parent's checkpoint."""
        check_same_model(self.parent_job, self._parent.id, job)
        self._check_length(job)
        if job.train.staleness > self._most_staleness:
            raise InputError(
                f"train.staleness: older versions were not kept. Set it to at most "
                f"{self._most_staleness}."
            )
        if not self._new_files:
            check_same_files(self.parent_job, job)


def _best_step(parent: JobState) -> int:
    if parent.best_step is None:
        raise InputError(
            f"--from: {parent.id} has no evaluation of a trained step, so none is the best. Name "
            "a step, and give the next job data.eval or data.eval_split."
        )
    return parent.best_step
