"""A unit of work, what the ledger knows about one, and the table of a job's units."""

import re
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Literal, NamedTuple, cast

from pydantic import BaseModel

from rollq.schemas.job import STAGES, Stage
from rollq.schemas.report import Report
from rollq.workers.plan.leases import Lease, is_free

# Besides training, an update unit writes a version or a checkpoint, or gathers an evaluation.
Kind = Literal["train", "version", "checkpoint", "eval"]

# The stages that each batch goes through, in order, before the update unit of its kind. The kinds
# are in the order in which a step comes to them. A job's evaluation may have further stages.
BATCH_STAGES: dict[Kind, tuple[Stage, ...]] = {
    "train": ("generate", "reward", "logprob"),
    "version": (),
    "checkpoint": (),
    "eval": ("generate", "reward"),
}
KINDS = list(BATCH_STAGES)
MAX_BATCHES = 2**24

_KEY = re.compile(rf"({'|'.join(KINDS)})?(\d+)\.(\d+)\.({'|'.join(STAGES)})")


class Unit(NamedTuple):
    """One task for a worker: a stage on one batch, or the update of one step."""

    stage: Stage
    step: int
    # Always 0 for the update, which takes every batch of its step.
    batch: int = 0
    kind: Kind = "train"

    @classmethod
    def from_key(cls, key: str) -> "Unit":
        """Returns the unit that has this key. Nothing else takes a key apart."""
        match = _KEY.fullmatch(key)
        if not match:
            raise ValueError(f"{key!r} is not the key of a unit")
        kind, step, batch, stage = match.groups()
        return cls(cast(Stage, stage), int(step), int(batch), cast(Kind, kind or "train"))

    @property
    def key(self) -> str:
        """The unit's name in JSON and in logs, such as `3.0.reward` or `eval3.0.update`."""
        prefix = "" if self.kind == "train" else self.kind
        return f"{prefix}{self.step}.{self.batch}.{self.stage}"

    @property
    def order(self) -> int:
        """The number by which units take turns, lowest first: by step, kind and batch."""
        return (self.step * len(KINDS) + KINDS.index(self.kind)) * MAX_BATCHES + self.batch

    def following(self, stages: Sequence[Stage]) -> "Unit | None":
        """Returns the same batch's unit in the next of the stages, or None if there is none."""
        later = stages[stages.index(self.stage) + 1 :]
        return self._replace(stage=later[0]) if later else None


class Lane(NamedTuple):
    """The units of one stage whose `order` lies between two bounds, both included."""

    stage: Stage
    first: int
    last: int

    @classmethod
    def of_unit(cls, unit: Unit) -> "Lane":
        return cls(unit.stage, unit.order, unit.order)

    @classmethod
    def of_step(cls, stage: Stage, step: int, kind: Kind = "train") -> "Lane":
        first = Unit(stage, step, 0, kind).order
        return cls(stage, first, first + MAX_BATCHES - 1)

    def has(self, unit: Unit) -> bool:
        return unit.stage == self.stage and self.first <= unit.order <= self.last


class UnitState(BaseModel):
    """How far a unit has got since it became ready."""

    ready_at: float
    # The lease of its latest claim, until that attempt ends.
    lease: Lease | None = None
    wait_seconds: float = 0.0
    # How many attempts have failed, and how many of those count against the job.
    retries: int = 0
    strikes: int = 0
    has_broken_a_worker: bool = False
    # Set by the commit. `output` is the fence under which the batch was written.
    output: str | None = None
    report: Report | None = None

    @property
    def is_waiting(self) -> bool:
        """Whether the unit needs a worker: it has none, or one whose lease was seen to run out."""
        return not self.output and (self.lease is None or self.lease.has_lapsed)


class Span(NamedTuple):
    """The time that a worker spent on a unit."""

    unit: Unit
    worker: str
    start: float
    end: float


class Units(MutableMapping[Unit, UnitState]):
    """A job's units that have become ready and are still needed, and the spans of those that ended.

    This table is in memory, and says what each question means. Redis answers them from indexes.
    """

    def __init__(self) -> None:
        self._entries: dict[Unit, UnitState] = {}
        # By the step that was under way when they ended.
        self._spans: dict[int, list[Span]] = {}

    def __getitem__(self, unit: Unit) -> UnitState:
        return self._entries[unit]

    def __setitem__(self, unit: Unit, entry: UnitState) -> None:
        self._entries[unit] = entry

    def __delitem__(self, unit: Unit) -> None:
        del self._entries[unit]

    def __iter__(self) -> Iterator[Unit]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        """Drops every unit. The spans stay."""
        self._entries.clear()

    def outputs(self) -> set[str]:
        """Returns the fences of the committed batches."""
        return {entry.output for entry in self._entries.values() if entry.output}

    def unfinished(self) -> list[Unit]:
        """Returns the units that have no output yet."""
        return [unit for unit, entry in self._entries.items() if not entry.output]

    def count_unfinished(self, lanes: Sequence[Lane]) -> int:
        """Counts the units in these lanes that have no output yet, all at one moment."""
        return sum(lane.has(unit) for unit in self.unfinished() for lane in lanes)

    def first_waiting(self, lane: Lane) -> Unit | None:
        """Returns the lane's first unit that needs a worker, if it has one."""
        waiting = [unit for unit, entry in self._entries.items() if entry.is_waiting]
        return min(filter(lane.has, waiting), key=lambda unit: unit.order, default=None)

    def lapsed(self, now: float) -> list[Unit]:
        """Returns the units whose lease has run out."""
        entries = self._entries.items()
        return [unit for unit, entry in entries if entry.lease and is_free(entry.lease, now)]

    def add_span(self, step: int, span: Span) -> None:
        self._spans[step] = [*self._spans.get(step, []), span]

    def spans_of(self, step: int) -> list[Span]:
        """Returns the spans of the units that ended while this step was under way."""
        return self._spans.get(step, [])

    def drop_spans(self, up_to: int) -> None:
        self._spans = {step: spans for step, spans in self._spans.items() if step > up_to}
