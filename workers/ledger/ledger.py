"""The ledger's interface, and the ledger of an inline run."""

import threading
import time
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from rollq.workers.plan.planner import live_batches
from rollq.workers.plan.state import JobState

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Transition = Callable[Concatenate[JobState, float, Arguments], Result]
# A batch as Arrow IPC.
Payload = bytes | memoryview


class UnknownJob(LookupError):
    """The ledger has no job of this id."""


class Ledger(Protocol):
    """The place that keeps each job's state, and the batches that pass between its units."""

    def create(self, state: JobState) -> None:
        """Enters a copy of a job's state."""

    def delete(self, job_id: str) -> None:
        """Removes a job."""

    def read(self, job_id: str) -> JobState:
        """Returns a copy of the job's state, or raises UnknownJob."""

    def change(
        self,
        job_id: str,
        transition: Transition[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Applies a transition atomically, and drops the batches that it made needless."""

    def write_batch(self, job_id: str, fence: str, payload: Payload) -> None:
        """Keeps a batch under a claim's fence. Nobody reads it unless that claim is committed."""

    def read_batch(self, job_id: str, fence: str) -> Payload:
        """Returns the batch that was written under this fence."""

    def drop_batch(self, job_id: str, fence: str) -> None:
        """Removes a batch that was not committed."""


def parse_state(job_id: str, text: str | bytes | None) -> JobState:
    """Returns the state in a ledger's document, or raises UnknownJob if there is no document."""
    if not text:
        raise UnknownJob(job_id)
    return JobState.parse(text, f"the ledger's entry for {job_id}")


class MemoryLedger:
    """The ledger of an inline run.

    It keeps each state as JSON, so that what would not survive Redis does not survive here either.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._documents: dict[str, str] = {}
        self._batches: dict[str, Payload] = {}

    def create(self, state: JobState) -> None:
        self._documents[state.id] = state.model_dump_json()

    def delete(self, job_id: str) -> None:
        del self._documents[job_id]

    def read(self, job_id: str) -> JobState:
        return parse_state(job_id, self._documents.get(job_id))

    def change(
        self,
        job_id: str,
        transition: Transition[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        with self._lock:
            state = self.read(job_id)
            live_before = live_batches(state)
            result = transition(state, time.time(), *args, **kwargs)
            self._documents[job_id] = state.model_dump_json()
            for fence in live_before - live_batches(state):
                self.drop_batch(job_id, fence)
            return result

    def write_batch(self, job_id: str, fence: str, payload: Payload) -> None:
        self._batches[fence] = payload

    def read_batch(self, job_id: str, fence: str) -> Payload:
        return self._batches[fence]

    def drop_batch(self, job_id: str, fence: str) -> None:
        self._batches.pop(fence, None)
