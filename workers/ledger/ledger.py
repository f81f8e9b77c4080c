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


class UnknownJob(LookupError):
    pass


class Ledger(Protocol):
    def create(self, state: JobState) -> None: ...

    def delete(self, job_id: str) -> None: ...

    def read(self, job_id: str) -> JobState: ...

    def change(
        self,
        job_id: str,
        transition: Transition[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Applies a transition atomically, and drops the batches that it made needless."""

    def write_batch(self, job_id: str, fence: str, payload: bytes) -> None:
        """Nobody reads the batch unless a commit with this fence follows."""

    def read_batch(self, job_id: str, fence: str) -> bytes: ...

    def drop_batch(self, job_id: str, fence: str) -> None:
        """One that was not committed."""


class MemoryLedger:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._states: dict[str, JobState] = {}
        self._batches: dict[str, bytes] = {}

    def create(self, state: JobState) -> None:
        self._states[state.id] = state

    def delete(self, job_id: str) -> None:
        del self._states[job_id]

    def read(self, job_id: str) -> JobState:
        if job_id not in self._states:
            raise UnknownJob(job_id)
        return self._states[job_id].model_copy(deep=True)

    def change(
        self,
        job_id: str,
        transition: Transition[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        with self._lock:
            state = self.read(job_id)
            before = live_batches(state)
            result = transition(state, time.time(), *args, **kwargs)
            self._states[job_id] = state
            for fence in before - live_batches(state):
                self.drop_batch(job_id, fence)
            return result

    def write_batch(self, job_id: str, fence: str, payload: bytes) -> None:
        self._batches[fence] = payload

    def read_batch(self, job_id: str, fence: str) -> bytes:
        return self._batches[fence]

    def drop_batch(self, job_id: str, fence: str) -> None:
        self._batches.pop(fence, None)
