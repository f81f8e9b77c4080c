"""A unit of work, and what the ledger knows about one."""

from typing import Literal, NamedTuple

from pydantic import BaseModel

from rollq.schemas.job import Stage
from rollq.schemas.report import Report
from rollq.workers.plan.leases import Lease

# Besides training, an update unit gathers an evaluation, or writes a version or a checkpoint.
Kind = Literal["train", "eval", "version", "checkpoint"]


class Unit(NamedTuple):
    """One task for a worker: a stage on one batch, or the update of one step."""

    stage: Stage
    step: int
    # Always 0 for the update, which takes every batch of its step.
    batch: int = 0
    kind: Kind = "train"

    @property
    def key(self) -> str:
        """The unit's name in JSON and in logs, such as `3.0.reward` or `eval3.0.update`."""
        prefix = "" if self.kind == "train" else self.kind
        return f"{prefix}{self.step}.{self.batch}.{self.stage}"


class UnitState(BaseModel):
    """How far a unit has got since it became ready."""

    ready_at: float
    # When its latest message was sent. None while it needs one.
    dispatched_at: float | None = None
    # The lease of its latest claim, until that attempt ends.
    lease: Lease | None = None
    wait_seconds: float = 0.0
    retries: int = 0
    # Set by the commit. `output` is the fence under which the batch was written.
    output: str | None = None
    report: Report | None = None


class Span(NamedTuple):
    """The time that a worker spent on a unit."""

    unit: Unit
    worker: str
    start: float
    end: float
