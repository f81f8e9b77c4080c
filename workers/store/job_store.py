"""One job's files in the store. docs/architecture.md shows the layout."""

import contextlib
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollq.pipeline.inputs import Inputs
from rollq.schemas.job import Job
from rollq.workers.faults import Corrupt, Outage
from rollq.workers.plan.state import JobState, Manifest, Record, StepRecord, Stored
from rollq.workers.store.manifests import find_damage, manifest_of
from rollq.workers.store.store import Store

ROLLOUTS_FILE = "rollouts.parquet"


class StoredJob(Stored):
    job: Job
    inputs: Manifest


def folder_name(kind: str, step: int, fence: str) -> str:
    return f"{kind}/{step:06}-{fence}"


class JobStore:
    def __init__(self, store: Store, job_id: str) -> None:
        self._store, self._root = store, f"jobs/{job_id}"
        self.job_id, self.is_local = job_id, store.local_folder is not None

    @contextlib.contextmanager
    def creating(self) -> Iterator[None]:
        """Nothing is left in the store if the block raises."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(Outage, OSError):
                self.delete()
            raise

    def write_job(self, gather: Callable[[Path], Job]) -> Job:
        """Stores the inputs that `gather` writes and the job that it returns."""
        with self._store.writing(f"{self._root}/inputs") as folder:
            job = gather(folder)
            manifest = manifest_of("inputs", folder)
        self.flush(manifest.folder)
        self._write("job.json", StoredJob(job=job, inputs=manifest))
        return job

    def exists(self) -> bool:
        return bool(self._store.names_in(self._root))

    def delete(self) -> None:
        self._store.delete(self._root)

    def read_job(self, state: JobState) -> Job:
        """The job as submitted, with its length now and the dtype and engine that it got."""
        job = StoredJob.parse(*self._read("job.json")).job.replace(train={"steps": state.steps})
        if state.runtime is None:
            return job
        return job.replace(
            model={"dtype": state.runtime.dtype}, generate={"engine": state.runtime.engine}
        )

    @contextlib.contextmanager
    def inputs(self, state: JobState, weights: bool = True) -> Iterator[Inputs]:
        """Without `weights`, those of a local policy are neither fetched nor verified."""
        manifest = StoredJob.parse(*self._read("job.json")).inputs
        for name in [] if weights else list(manifest.files):
            if name.startswith("model/") and name.endswith(".safetensors"):
                del manifest.files[name]
        with self.open(manifest) as folder:
            yield Inputs(self.read_job(state), folder)

    def write_state(self, state: JobState) -> None:
        self._write("state.json", state)

    def read_state(self) -> JobState:
        return JobState.parse(*self._read("state.json"))

    def write_record(self, record: StepRecord) -> None:
        self._write(f"steps/{record.step:06}.json", record)

    def read_record(self, state: JobState, step: int) -> StepRecord:
        return state.records.get(step) or self.read_archived(step)

    def read_archived(self, step: int) -> StepRecord:
        return StepRecord.parse(*self._read(f"steps/{step:06}.json"))

    def write_evaluation(self, record: Record) -> None:
        self._write(f"evaluations/{record.step:06}.json", record)

    def read_evaluations(self, state: JobState, after: int = -1) -> list[Record]:
        if state.evaluated_step <= after:
            return []
        names = self._store.names_in(f"{self._root}/evaluations")
        stored = {int(name.partition(".")[0]) for name in names if name[0].isdecimal()}
        return [
            state.evaluations.get(step) or Record.parse(*self._read(f"evaluations/{step:06}.json"))
            for step in sorted(stored | set(state.evaluations))
            if after < step <= state.evaluated_step
        ]

    def write_rollouts(self, step: int, fence: str, rollouts: pa.Table) -> Manifest:
        def save(folder: Path) -> None:
            pq.write_table(rollouts, folder / ROLLOUTS_FILE, compression="zstd")

        return self.write_folder("rollouts", step, fence, save)

    def read_rollouts(self, record: Record) -> pa.Table:
        with self.open(record.rollouts) as folder, pq.ParquetFile(folder / ROLLOUTS_FILE) as file:
            return file.read()

    def write_folder(
        self, kind: str, step: int, fence: str, save: Callable[[Path], None]
    ) -> Manifest:
        path = folder_name(kind, step, fence)
        with self._store.writing(f"{self._root}/{path}") as folder:
            save(folder)
            return manifest_of(path, folder)

    def copy_folder(self, source: "JobStore", manifest: Manifest) -> None:
        with (
            source.open(manifest) as old,
            self._store.writing(f"{self._root}/{manifest.folder}") as new,
        ):
            shutil.copytree(old, new, copy_function=shutil.copyfile, dirs_exist_ok=True)
        self.flush(manifest.folder)

    def flush(self, folder: str) -> None:
        self._store.flush(f"{self._root}/{folder}")

    def delete_folders(self, kind: str, up_to: int, keep: Collection[str]) -> None:
        for name in self._store.names_in(f"{self._root}/{kind}"):
            number = name.partition("-")[0]
            if number.isdecimal() and int(number) <= up_to and f"{kind}/{name}" not in keep:
                self._store.delete(f"{self._root}/{kind}/{name}")

    def upload(self, source: Path, folder: str) -> None:
        self._store.upload(source, f"{self._root}/{folder}")

    def download(self, manifest: Manifest, target: Path) -> None:
        self._store.download(f"{self._root}/{manifest.folder}", manifest.files, target)
        self.verify(manifest, target)

    @contextlib.contextmanager
    def open(self, manifest: Manifest) -> Iterator[Path]:
        """The folder on this disk, with every checksum verified."""
        with self._store.reading(f"{self._root}/{manifest.folder}", manifest.files) as folder:
            self.verify(manifest, folder)
            yield folder

    def verify(self, manifest: Manifest, folder: Path) -> None:
        if damage := find_damage(manifest, folder):
            raise Corrupt(
                f"{self._root}/{manifest.folder}/{damage[0]} in the store is {damage[1]}. "
                "Restore it from a backup."
            )

    def _write(self, name: str, document: Stored) -> None:
        self._store.write(f"{self._root}/{name}", document.model_dump_json().encode())

    def _read(self, name: str) -> tuple[bytes, str]:
        origin = f"{self._root}/{name} in the store"
        try:
            return self._store.read(f"{self._root}/{name}"), origin
        except FileNotFoundError:
            if self.exists():
                raise Corrupt(f"{origin} is missing. Restore it from a backup.") from None
            # Likely this process's mistake, for which the job must not fail.
            raise Outage(
                f"there is no {origin}. Give every worker and client the same ROLLQ_STORE."
            ) from None
