"""Starts a job from another's checkpoint. It gets its own copy, so the other may be removed."""

import shutil
from collections import defaultdict
from pathlib import Path

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.preflight.check_model import Review
from rollq.pipeline.preflight.gather import check_and_resolve, gather_inputs
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from rollq.schemas.template import fields_of
from rollq.workers.faults import Corrupt
from rollq.workers.plan.planner import sampling_version
from rollq.workers.plan.state import JobState
from rollq.workers.store.job_store import JobStore

# The keys of a reward or algorithm that decide what is copied for it, or checked against the data.
SOURCE_KEYS = {
    "type",
    "function",
    "include",
    "model",
    "revision",
    "store_weights",
    "answer_column",
    "when",
    "template",
    "convention",
}
# The keys of `data` that decide which rows are copied.
DATA_KEYS = {
    "train",
    "eval",
    "eval_split",
    "format",
    "encoding",
    "prompt_column",
    "prompt_parts",
    "ignore_columns",
}
# The settings that a branch's own job file need not repeat.
INHERITED_KEYS = (
    ("model", "quantize"),
    ("model", "head_dtype"),
    ("train", "rounding"),
    ("train", "recompute"),
)


class Branch:
    """The checkpoint of a parent job from which a new job is to start.

    With `new_files` the data and code are read afresh, and else they are the parent's.
    """

    def __init__(
        self, parent_store: JobStore, parent: JobState, step: int, *, new_files: bool
    ) -> None:
        if step not in parent.checkpoints:
            kept = ", ".join(map(str, sorted(parent.checkpoints))) or "none yet"
            raise InputError(
                f"--from: {parent.id} has no checkpoint at step {step}. It has: {kept}. Pausing "
                "a job makes one, and checkpoint.keep_every keeps more."
            )
        self._parent_store = parent_store
        self._parent = parent
        self._step = step
        self._new_files = new_files
        self.parent_id = parent.id
        self.parent_job = parent_store.read_job(parent)

    def gather(self, job: Job, folder: Path, review: Review | None = None) -> Job:
        """Checks the new job, writes its inputs into the folder, and returns it resolved."""
        parent = self.parent_job
        if self._new_files:
            job = _with_settings_of(parent, job)
        self._check(job)
        # The prompts go on where the parent's stopped, even if a step takes more or fewer of them.
        gap = self._step * (parent.train.prompts_per_step - job.train.prompts_per_step)
        model = parent.model.model_dump(exclude={"head_dtype"})
        job = job.replace(model=model, data={"offset": parent.data.offset + gap})
        with self._parent_store.inputs(self._parent) as inherited:
            if self._new_files:
                return gather_inputs(job, folder, policy_from=inherited, review=review)
            shutil.copytree(
                inherited.folder, folder, copy_function=shutil.copyfile, dirs_exist_ok=True
            )
        return check_and_resolve(Inputs(job, folder), is_branch=True, review=review)

    def start(self, state: JobState, job_store: JobStore) -> None:
        """Moves the new job's state to the parent's step, and copies what it needs from there."""
        step = self._step
        state.parent = f"{self._parent.id}@{step}"
        state.step = state.first_step = state.archived_step = state.tracking.step = step
        # Permanent, as the steps before it are not there to be replayed.
        checkpoint = self._parent.checkpoints[step].model_copy(update={"permanent": True})
        state.checkpoints = {step: checkpoint}
        try:
            job_store.copy_folder(self._parent_store, checkpoint.manifest)
            self._copy_versions(state, job_store)
        except Corrupt as error:
            if self._parent.is_active and not self._parent.checkpoints[step].permanent:
                raise InputError(
                    f"--from: {self._parent.id} has moved on from that checkpoint. Pause it first."
                ) from error
            raise

    def _copy_versions(self, state: JobState, job_store: JobStore) -> None:
        """Copies the versions that sample the next steps, and those that their deltas build on."""
        oldest_needed = max(1, sampling_version(self._parent, self._step + 1))
        folders = self._parent_store.read_record(self._parent, oldest_needed).version_folders
        snapshot_step = oldest_needed + 1 - len(folders)
        for step in range(snapshot_step, self._step + 1):
            record = self._parent_store.read_record(self._parent, step)
            state.records[step] = record
            job_store.copy_folder(self._parent_store, record.stored_version)
            job_store.write_record(record)

    def _check(self, job: Job) -> None:
        """Refuses a job that cannot go on from the parent's checkpoint."""
        parent = self.parent_job
        has_same_model = (
            job.model.path == parent.model.path
            and job.model.revision in (None, parent.model.revision)
            and job.model.dtype in ("auto", parent.model.dtype)
            and job.model.quantize == parent.model.quantize
            and job.lora == parent.lora
        )
        if not has_same_model:
            raise InputError(
                f"model, lora: a branch goes on training the model of {self._parent.id}, which "
                f"is {parent.model.path}. Leave both as they are in that job."
            )
        if job.model.store_weights and parent.model.revision and not parent.model.store_weights:
            raise InputError(
                f"model.store_weights: a branch copies the model's files from {self._parent.id}, "
                "which has no weights among them. Leave it out, and fill each worker's HF_HOME."
            )
        if job.train.rounding != parent.train.rounding:
            raise InputError(
                "train.rounding: it decides where the master weights start, and a branch goes on "
                f"from those of {self._parent.id}. Leave it at {parent.train.rounding}."
            )
        if job.train.steps <= self._step:
            raise InputError(
                f"train.steps: a branch counts on from step {self._step}, so set it higher."
            )
        if job.train.staleness > parent.train.staleness:
            raise InputError(
                f"train.staleness: older versions were not kept. Set it to at most "
                f"{parent.train.staleness}."
            )
        if not self._new_files and _sources(job) != _sources(parent):
            raise InputError(
                "--from: these overrides name other data, code or rewards. Give a job file too."
            )


def _with_settings_of(parent: Job, job: Job) -> Job:
    """Gives a job the parent's value of each inherited setting that its file leaves out."""
    inherited: dict[str, dict[str, object]] = defaultdict(dict)
    for section, key in INHERITED_KEYS:
        # Without an adapter, 4 bits would be no valid job. Such a branch is refused later.
        can_inherit = key != "quantize" or job.lora is not None
        if can_inherit and key not in getattr(job, section).model_fields_set:
            inherited[section][key] = getattr(getattr(parent, section), key)
    return job.replace(**inherited)


def _sources(job: Job) -> list[object]:
    """Lists the settings that decide which data and code are copied for a job."""
    sources: list[object] = [
        job.data.model_dump(include=DATA_KEYS),
        fields_of(job.data.prompt_template),
        *(reward.model_dump(include=SOURCE_KEYS) for reward in job.rewards),
    ]
    has_own_algorithm = ":" in job.algorithm.type
    if has_own_algorithm:
        sources.append(job.algorithm.model_dump(include=SOURCE_KEYS))
    return sources
