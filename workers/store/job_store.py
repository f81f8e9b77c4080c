"""Reads and writes one job's files in the store. docs/architecture.md shows the layout."""

import contextlib
import functools
import logging
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
from pydantic import BaseModel

from rollq.pipeline.data.job_rows import JobRows
from rollq.pipeline.inputs import Inputs
from rollq.schemas.errors import RollqError
from rollq.schemas.job import Job
from rollq.schemas.plans import plan_of
from rollq.workers.faults import Corrupt, Outage
from rollq.workers.plan.records import Manifest, Record, StepRecord, Stored
from rollq.workers.plan.state import JobState
from rollq.workers.store.manifests import find_damage, manifest_of
from rollq.workers.store.rollout_file import RolloutFile, write_rollout_file
from rollq.workers.store.scratch import overlaid
from rollq.workers.store.shared_inputs import SharedInputs
from rollq.workers.store.store import CannotDelete, Store

logger = logging.getLogger(__name__)

ROLLOUTS_FILE = "rollouts.parquet"

Document = TypeVar("Document", bound=Stored)


class StoredJob(Stored):
    """The content of job.json: the resolved job, and the checksums of its inputs."""

    # A job that has its own inputs is still written in format 1, which every release reads.
    format: int = 2
    job: Job
    inputs: Manifest
    # The sweep that keeps the files of its inputs, if the job does not. Format 2 added this.
    sweep: str | None = None


class _OfSweep(BaseModel):
    """The part of job.json that is needed to measure or remove a job, whatever the rest is."""

    sweep: str | None = None


def folder_name(kind: str, step: int, fence: str) -> str:
    """Names the folder that a claim writes. With the fence in it, no two claims share one."""
    return f"{kind}/{step:06}-{fence}"


class JobStore:
    """One job's part of the store: its documents, and its folders with their checksums."""

    def __init__(self, store: Store, job_id: str) -> None:
        self._store = store
        self._root = f"jobs/{job_id}"
        self.job_id = job_id
        self.is_local = store.local_folder is not None

    @contextlib.contextmanager
    def creating(self) -> Iterator[None]:
        """Deletes the job from the store if the block raises."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(RollqError, OSError):
                self.delete()
            raise

    def write_job(self, gather: Callable[[Path], Job]) -> Job:
        """Stores the inputs that `gather` writes and the job that it returns."""
        with self._store.writing(f"{self._root}/inputs") as folder:
            job = gather(folder)
            manifest = manifest_of("inputs", folder)
        self.flush(manifest.folder)
        self._write("job.json", StoredJob(format=1, job=job, inputs=manifest))
        return job

    def write_job_of_sweep(self, job: Job, inputs: Manifest, sweep_id: str) -> None:
        """Stores a job whose inputs are among the `SharedInputs` of a sweep."""
        self._write("job.json", StoredJob(job=job, inputs=inputs, sweep=sweep_id))

    def read_input_checksums(self) -> dict[str, str]:
        return self._read(StoredJob, "job.json").inputs.files

    def shared_inputs(self) -> SharedInputs | None:
        """Returns the inputs of the job's sweep, if it has one and its job.json can be read."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            sweep_id = _OfSweep.model_validate_json(self._store.read(self._path("job.json"))).sweep
            return SharedInputs(self._store, sweep_id) if sweep_id else None
        return None

    def beside(self, job_id: str) -> "JobStore":
        """Returns another job's part of the same store."""
        return JobStore(self._store, job_id)

    def exists(self) -> bool:
        return bool(self.names())

    def names(self) -> list[str]:
        """Lists the job's documents and kinds of folder, such as job.json and versions."""
        return self._store.names_in(self._root)

    def size(self) -> int:
        """Adds up the bytes of the job's files, with its share of those that a sweep keeps."""
        shared = self.shared_inputs()
        return self.own_size() + (shared.share_of(self.job_id) if shared else 0)

    def own_size(self, part: str = "") -> int:
        """Adds up the bytes in the job's folder, or in a part of it."""
        return self._store.size(self._path(part))

    def modified_at(self) -> float:
        """Returns when any of the job's files was last written, in seconds since 1970."""
        return self._store.modified_at(self._root)

    def delete(self, part: str = "") -> None:
        """Deletes the job's files, or a part of them."""
        self._store.delete(self._path(part))

    def read_job(self, state: JobState) -> Job:
        """Reads the job as submitted, with its present length and what `auto` has come to mean."""
        submitted = self._read(StoredJob, "job.json").job
        job = submitted.replace(train={"steps": state.steps})
        if "rounding" not in submitted.train.model_fields_set:
            # It was stored before there was a choice.
            job = job.replace(train={"rounding": "nearest"})
        if state.plan == "separate" and plan_of(job) == "fused":
            # It keeps the plan that it was submitted with.
            job = job.replace(train={"recompute": "separate"})
        runtime = state.runtime
        if runtime is None:
            return job
        return job.replace(
            model={"dtype": runtime.dtype},
            generate={"engine": runtime.engine},
            train={
                "micro_batch_tokens": runtime.micro_batch_tokens or job.train.micro_batch_tokens
            },
        )

    @contextlib.contextmanager
    def inputs(self, state: JobState, *, weights: bool = True) -> Iterator[Inputs]:
        """Yields the job's inputs on this disk, with every checksum verified.

        Without `weights`, those of a local policy or teacher are neither fetched nor verified.
        """
        if weights and state.lacks_model:
            raise Outage(f"the store does not have the starting model of {self.job_id} yet.")
        stored = self._read(StoredJob, "job.json")
        manifests = [stored.inputs]
        if state.origin and state.origin.model:
            manifests.append(state.origin.model)
        if not weights:
            manifests = list(map(_without_weights, manifests))
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(self._open_inputs(manifests[0], stored.sweep))
            later = [stack.enter_context(self.open(manifest)) for manifest in manifests[1:]]
            if later:
                folder = stack.enter_context(overlaid(folder, *later))
            yield Inputs(self.read_job(state), folder)

    def write_state(self, state: JobState) -> None:
        self._write("state.json", state)

    def read_state(self) -> JobState:
        return self._read(JobState, "state.json")

    def write_record(self, record: StepRecord) -> None:
        self._write(f"steps/{record.step:06}.json", record)

    def read_record(self, state: JobState, step: int) -> StepRecord:
        """Returns a finished step's record: the state's if it still has it, or else the store's."""
        return state.records.get(step) or self.read_archived(step)

    def read_archived(self, step: int) -> StepRecord:
        """Reads a step's record from the store, where it always has its spans."""
        return self._read(StepRecord, f"steps/{step:06}.json")

    def write_evaluation(self, record: Record) -> None:
        self._write(f"evaluations/{record.step:06}.json", record)

    def read_evaluations(
        self, state: JobState, after: int = -1, up_to: int | None = None
    ) -> list[Record]:
        """Returns the records of the evaluations after one step and up to another, oldest first."""
        last = state.evaluated_step if up_to is None else min(up_to, state.evaluated_step)
        if last <= after:
            return []
        names = self._store.names_in(f"{self._root}/evaluations")
        stored_steps = {int(name.partition(".")[0]) for name in names if name[0].isdecimal()}
        return [
            state.evaluations.get(step) or self._read(Record, f"evaluations/{step:06}.json")
            for step in sorted(stored_steps | set(state.evaluations))
            if after < step <= last
        ]

    def write_rollouts(self, step: int, fence: str, rollouts: pa.Table, rows: JobRows) -> Manifest:
        def save(folder: Path) -> None:
            write_rollout_file(folder / ROLLOUTS_FILE, rollouts, rows)

        return self.write_folder("rollouts", step, fence, save)

    def read_rollouts(self, record: Record) -> pa.Table:
        """Reads a record's rollouts as users get them, with their `data` and `prompt`."""
        with self.open_rollouts(record) as file:
            return file.read()

    def read_batch(self, record: Record) -> pa.Table:
        """Reads a record's rollouts as a stage takes them."""
        with self.open_rollouts(record) as file:
            return file.read_batch()

    @contextlib.contextmanager
    def open_rollouts(self, record: Record, *, in_part: bool = False) -> Iterator[RolloutFile]:
        """Yields a record's file of rollouts, with its checksum verified.

        With `in_part`, only what is read is fetched, and is verified by its pages' checksums. A
        file that has none is fetched whole.
        """
        if in_part:
            path = f"{self._root}/{record.rollouts.folder}/{ROLLOUTS_FILE}"
            with self._verifying_on_error(record.rollouts), self._store.open(path) as source:
                file = RolloutFile(source, self._read_input)
                if file.has_checksums:
                    yield file
                    return
        with (
            self.open(record.rollouts) as folder,
            contextlib.closing(RolloutFile(folder / ROLLOUTS_FILE, self._read_input)) as file,
        ):
            yield file

    def write_folder(
        self, kind: str, step: int, fence: str, save: Callable[[Path], None]
    ) -> Manifest:
        """Stores what `save` writes as the folder of a claim, and returns its checksums."""
        path = folder_name(kind, step, fence)
        with self._store.writing(f"{self._root}/{path}") as folder:
            save(folder)
            return manifest_of(path, folder)

    def copy_folder(self, source: "JobStore", manifest: Manifest) -> None:
        """Copies a folder of another job to the same place in this one."""
        with (
            source.open(manifest) as old,
            self._store.writing(f"{self._root}/{manifest.folder}") as new,
        ):
            shutil.copytree(old, new, copy_function=shutil.copyfile, dirs_exist_ok=True)
        self.flush(manifest.folder)

    def flush(self, folder: str) -> None:
        self._store.flush(f"{self._root}/{folder}")

    def folders(self, kind: str) -> dict[str, int]:
        """Returns the step of each folder of that kind, whether or not it was committed."""
        steps = {}
        for name in self._store.names_in(f"{self._root}/{kind}"):
            step = name.partition("-")[0]
            if step.isdecimal():
                steps[f"{kind}/{name}"] = int(step)
        return steps

    def delete_folders(self, kind: str, up_to: int, keep: Collection[str]) -> None:
        """Deletes the folders of that kind up to and including a step, except those in `keep`.

        A store that cannot delete only costs room, so that is a warning.
        """
        try:
            for folder, step in self.folders(kind).items():
                if step <= up_to and folder not in keep:
                    self.delete(folder)
        except CannotDelete:
            _warn_once_of_kept_folders(self.job_id, kind)

    def delete_starting_weights(self, state: JobState) -> None:
        """Deletes the job's own copy of the weights that it started from, and of its teacher's."""
        manifests = [self._read(StoredJob, "job.json").inputs]
        if state.origin and state.origin.model:
            manifests.append(state.origin.model)
        try:
            for manifest in manifests:
                for name in manifest.files.keys() - _without_weights(manifest).files.keys():
                    self.delete(f"{manifest.folder}/{name}")
        except CannotDelete:
            _warn_once_of_kept_folders(self.job_id, "weights")

    def upload(self, source: Path, folder: str) -> None:
        self._store.upload(source, f"{self._root}/{folder}")

    def download(self, manifest: Manifest, target: Path) -> None:
        """Copies the manifest's folder into `target`, and verifies every checksum."""
        self._store.download(f"{self._root}/{manifest.folder}", manifest.files, target)
        self.verify(manifest, target)

    @contextlib.contextmanager
    def open(self, manifest: Manifest) -> Iterator[Path]:
        """Yields the manifest's folder on this disk, with every checksum verified."""
        with self._store.reading(f"{self._root}/{manifest.folder}", manifest.files) as folder:
            self.verify(manifest, folder)
            yield folder

    def verify(self, manifest: Manifest, folder: Path) -> None:
        """Raises `Corrupt` unless the folder on this disk is what the manifest says."""
        damage = find_damage(manifest, folder)
        if damage:
            raise _corrupt(f"{self._root}/{manifest.folder}/{damage.name}", damage.problem)

    @contextlib.contextmanager
    def _open_inputs(self, manifest: Manifest, sweep_id: str | None) -> Iterator[Path]:
        """Does what `open` does, for inputs that are the job's own or those of its sweep."""
        if sweep_id is None:
            with self.open(manifest) as folder:
                yield folder
            return
        shared = SharedInputs(self._store, sweep_id)
        with shared.reading(manifest) as folder:
            damage = find_damage(manifest, folder)
            if damage:
                path = shared.path_of(manifest.files[damage.name])
                raise _corrupt(f"{path} ({damage.name} of {self.job_id})", damage.problem)
            yield folder

    @contextlib.contextmanager
    def _verifying_on_error(self, manifest: Manifest) -> Iterator[None]:
        """Raises `Corrupt` in place of the block's error, if the manifest's folder is damaged."""
        try:
            yield
        except Outage:
            raise
        except Exception:
            with self.open(manifest):
                raise

    def _path(self, part: str) -> str:
        return f"{self._root}/{part}" if part else self._root

    def _read_input(self, name: str, start: int, end: int) -> bytes:
        path = self._shared_paths.get(name, f"{self._root}/inputs/{name}")
        try:
            return self._store.read(path, start, end)
        except FileNotFoundError:
            raise _corrupt(path, "missing") from None

    @functools.cached_property
    def _shared_paths(self) -> dict[str, str]:
        """The path of each of the job's inputs that a sweep keeps, by its name."""
        shared = self.shared_inputs()
        if shared is None:
            return {}
        return {name: shared.path_of(file) for name, file in self.read_input_checksums().items()}

    def _write(self, name: str, document: Stored) -> None:
        self._store.write(f"{self._root}/{name}", document.model_dump_json().encode())

    def _read(self, schema: type[Document], name: str) -> Document:
        origin = f"{self._root}/{name} in the store"
        try:
            text = self._store.read(f"{self._root}/{name}")
        except FileNotFoundError:
            if self.exists():
                raise Corrupt(f"{origin} is missing. Restore it from a backup.") from None
            # Likely this process's mistake, for which the job must not fail.
            raise Outage(
                f"there is no {origin}. Give every worker and client the same ROLLQ_STORE."
            ) from None
        return schema.parse(text, origin)


def _corrupt(path: str, problem: str) -> Corrupt:
    return Corrupt(f"{path} in the store is {problem}. Restore it from a backup.")


def _without_weights(manifest: Manifest) -> Manifest:
    files = {
        name: checksum
        for name, checksum in manifest.files.items()
        if not (name.startswith(("model/", "teacher/")) and name.endswith(".safetensors"))
    }
    return Manifest(folder=manifest.folder, files=files)


@functools.cache
def _warn_once_of_kept_folders(job_id: str, kind: str) -> None:
    logger.warning(
        "The store cannot delete, so the old %s of %s stay there. `rollq doctor` says why.",
        kind,
        job_id,
    )
