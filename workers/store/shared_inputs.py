"""Keeps the inputs of a sweep's jobs, each distinct file once, for as long as a job needs it.

An index says which job has which files. It is written before them and never changes, and a job
counts while it has a folder or a submit's note. So the files in use only ever get fewer, and any
process may delete the others at any time.
"""

import contextlib
import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from rollq.pipeline.system.parallel import in_parallel
from rollq.schemas.errors import InputError
from rollq.workers.plan.records import Manifest, Stored
from rollq.workers.store.manifests import checksum_of
from rollq.workers.store.scratch import scratch_folder
from rollq.workers.store.store import Store
from rollq.workers.store.submissions import Submissions

FOLDER = "sweeps"
INDEX_ENDING = ".json"
# A smaller file is copied for its reader: code may follow its own link to look for its neighbours.
LINKED_BYTES = 2**20


class Index(Stored):
    """The checksums of the files that each job of a sweep has."""

    jobs: dict[str, list[str]]


def sweeps_in(store: Store) -> list["SharedInputs"]:
    """Lists the inputs of every sweep."""
    indexes = [name for name in store.names_in(FOLDER) if name.endswith(INDEX_ENDING)]
    return [SharedInputs(store, name.removesuffix(INDEX_ENDING)) for name in indexes]


class SharedInputs:
    """The input files of one sweep in the store, which are named by their checksums."""

    def __init__(self, store: Store, sweep_id: str) -> None:
        self._store = store
        self.folder = f"{FOLDER}/{sweep_id}"
        self._index_path = self.folder + INDEX_ENDING

    def path_of(self, checksum: str) -> str:
        return f"{self.folder}/{checksum}"

    def write(self, folders: Mapping[str, Path]) -> dict[str, Manifest]:
        """Stores a folder for each job, and returns its manifest. Each job must have its note."""
        files = {job_id: _files_in(folder) for job_id, folder in folders.items()}
        distinct = {file for of_job in files.values() for file in of_job.values()}
        stamps = {file: _stamp(file) for file in distinct}
        checksums = dict(zip(distinct, in_parallel(checksum_of, distinct), strict=True))
        named = {
            job_id: {name: checksums[file] for name, file in of_job.items()}
            for job_id, of_job in files.items()
        }
        index = Index(jobs={job_id: sorted(set(own.values())) for job_id, own in named.items()})
        self._store.write(self._index_path, index.model_dump_json().encode())

        def put(file: Path) -> None:
            self._store.put(file, self.path_of(checksums[file]))
            if _stamp(file) != stamps[file]:
                raise InputError(f"{file} changed while it was copied. Submit the sweep again.")

        one_of_each = {checksum: file for file, checksum in checksums.items()}
        in_parallel(put, one_of_each.values())
        self._store.flush(self.folder)
        return {job_id: Manifest(folder="inputs", files=own) for job_id, own in named.items()}

    @contextlib.contextmanager
    def reading(self, manifest: Manifest) -> Iterator[Path]:
        """Yields a folder on this disk with those of a job's files that exist, by their names."""
        root = self._store.local_folder
        with scratch_folder() as folder:

            def get(name: str) -> None:
                path = self.path_of(manifest.files[name])
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileNotFoundError):
                    if root is None:
                        self._store.get(path, folder / name)
                    elif (root / path).stat().st_size < LINKED_BYTES:
                        shutil.copyfile(root / path, folder / name)
                    else:
                        (folder / name).symlink_to(root / path)

            in_parallel(get, manifest.files)
            yield folder

    def share_of(self, job_id: str) -> int:
        """Returns a job's part of the bytes. Each file is split evenly among those that have it."""
        files = self._files_by_job()
        users = Counter(checksum for of_job in files.values() for checksum in of_job)
        sizes = self._store.sizes_in(self.folder)
        return round(sum(sizes.get(file, 0) / users[file] for file in files.get(job_id, ())))

    def unused(self, without: Collection[str] = ()) -> dict[str, int]:
        """Returns the size by path of all that no job needs, once those in `without` are gone."""
        index_size = self._store.size(self._index_path)
        if not index_size:
            return {}  # Without it, nothing is known to be unused.
        sizes = self._store.sizes_in(self.folder)
        files = self._files_by_job()
        needed = {file for job_id in files.keys() - set(without) for file in files[job_id]}
        if needed:
            return {self.path_of(name): size for name, size in sizes.items() if name not in needed}
        # The index goes last, so that the rest is still found if deleting is cut short.
        return {self.folder: sum(sizes.values()), self._index_path: index_size}

    def delete_unused(self) -> None:
        for path in self.unused():
            self._store.delete(path)

    def _files_by_job(self) -> dict[str, list[str]]:
        """Reads the index, and leaves out the jobs that are gone."""
        try:
            text = self._store.read(self._index_path)
        except FileNotFoundError:
            return {}
        index = Index.parse(text, f"{self._index_path} in the store")
        # In this order, as a job gets its folder before it loses its note.
        present = {*Submissions(self._store).job_ids(), *self._store.names_in("jobs")}
        return {job_id: files for job_id, files in index.jobs.items() if job_id in present}


def _files_in(folder: Path) -> dict[str, Path]:
    """Returns the file that each name in a folder leads to, through any links."""
    files = filter(Path.is_file, sorted(folder.rglob("*")))
    return {file.relative_to(folder).as_posix(): file.resolve() for file in files}


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
