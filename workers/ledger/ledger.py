"""The ledger's interface, and what every ledger does with a job's document."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Unit

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Transition = Callable[Concatenate[JobState, float, Arguments], Result]
# Columns of a batch, as Arrow IPC.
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
        """Returns a copy of the job's state, or raises UnknownJob.

        Its units may be fetched only when they are first looked at.
        """

    def change(
        self,
        job_id: str,
        transition: Transition[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Applies a transition atomically, and drops the batches that it made needless.

        If the result could not be read back, it raises ValueError and changes nothing.
        """

    def renew_claim(self, job_id: str, unit: Unit, fence: str, seconds: float) -> bool:
        """Does as `claiming.renew`, to a lease of that length, and writes no document."""

    def renew_optimiser(self, job_id: str, worker: str, seconds: float) -> bool:
        """Does as `control.keep_optimiser`, to a lease of that length, and writes no document."""

    def write_batch(self, job_id: str, fence: str, payload: Payload) -> None:
        """Keeps a batch under a claim's fence. Nobody reads it unless that claim is committed."""

    def read_batch(self, job_id: str, fence: str) -> Payload | None:
        """Returns the batch that was written under this fence, or None if it has been lost."""

    def drop_batch(self, job_id: str, fence: str) -> None:
        """Removes a batch that was not committed."""


def parse_state(job_id: str, text: str | bytes | None) -> JobState:
    """Returns the state in a ledger's document, or raises UnknownJob if there is no document."""
    if not text:
        raise UnknownJob(job_id)
    return JobState.parse(text, f"the ledger's entry for {job_id}")
