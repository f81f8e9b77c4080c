"""The notes by which a submit that is under way can be told from one that was killed."""

import contextlib
from collections.abc import Iterator

from rollq.schemas.errors import RollqError
from rollq.workers.faults import Corrupt
from rollq.workers.plan.records import Stored
from rollq.workers.plan.state import Owner
from rollq.workers.store.store import Store

FOLDER = "submitting"


class Submission(Stored):
    """A note that a process is copying a new job into the store."""

    # None if it is not known.
    process: Owner | None = None
    # The job that a branch or a chained job copies from.
    parent_id: str | None = None
    # The sweep among whose inputs the job's are.
    sweep: str | None = None


class Submissions:
    """The store's notes of submits that have not ended, by the id of their job."""

    def __init__(self, store: Store) -> None:
        self._store = store

    @contextlib.contextmanager
    def noting(self, job_id: str, submission: Submission) -> Iterator[None]:
        """Keeps a note in the store during the block."""
        self.write(job_id, submission)
        try:
            yield
        finally:
            with contextlib.suppress(RollqError, OSError):
                self.delete(job_id)

    def write(self, job_id: str, submission: Submission) -> None:
        self._store.write(note_path(job_id), submission.model_dump_json().encode())

    def job_ids(self) -> list[str]:
        return self._store.names_in(FOLDER)

    def read(self, job_id: str) -> Submission | None:
        """Returns the note of a job's submit, or None if it has none that can be read."""
        path = note_path(job_id)
        try:
            return Submission.parse(self._store.read(path), f"{path} in the store")
        except (FileNotFoundError, Corrupt):
            return None

    def delete(self, job_id: str) -> None:
        self._store.delete(note_path(job_id))


def note_path(job_id: str) -> str:
    return f"{FOLDER}/{job_id}"
