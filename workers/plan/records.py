"""The records of what a job has written to the store: steps, evaluations and checkpoints."""

import json
from collections.abc import Iterable
from typing import Any, Self

from pydantic import BaseModel, Field

from rollq.pipeline.metrics.histogram import Histogram
from rollq.schemas.errors import RollqError
from rollq.schemas.metrics import Metrics
from rollq.workers.faults import Corrupt
from rollq.workers.plan.leases import Fenced
from rollq.workers.plan.units import Span

FORMAT = 1


class _Format(BaseModel):
    """The one field that a document of any format has."""

    format: int


class Stored(BaseModel):
    """A JSON document that carries the number of its format."""

    format: int = FORMAT

    @classmethod
    def parse(cls, text: str | bytes, origin: str) -> Self:
        """Reads the document, and names its `origin` in the error if it is corrupt or too new."""
        current = cls.model_fields["format"].default
        try:
            number = _Format.model_validate_json(text).format
            if number > current:
                raise RollqError(f"{origin} has format {number}. Upgrade rollq to read it.")
            if number < current:
                return cls.model_validate(cls.upgrade(json.loads(text)))
            return cls.model_validate_json(text)
        except (ValueError, KeyError) as error:
            raise Corrupt(f"{origin} is corrupt. Restore it from a backup.") from error

    @classmethod
    def upgrade(cls, document: dict[str, Any]) -> dict[str, Any]:
        """Returns today's fields for a document of an earlier format."""
        return document


class Manifest(BaseModel):
    """A folder in the store, with the checksum of each of its files."""

    folder: str
    files: dict[str, str]


class Record(Stored, Fenced):
    """A finished evaluation, and what a finished step has in common with one."""

    step: int
    fence: str = Field(alias="token")
    ended_at: float = 0.0
    rollouts: Manifest
    metrics: Metrics
    # So that a report need not read the rollouts. A record of an earlier release has none.
    histograms: dict[str, Histogram] = Field(default_factory=dict)


class Delta(BaseModel):
    """What the store has in place of a version's own files: their changes since the one before."""

    manifest: Manifest
    # The folders that it builds on, one for each step before it, from a snapshot on.
    bases: list[str]


class StepRecord(Record):
    """A finished step of training, with all that a replay of it needs."""

    # None until it is published. That can only be so for the last finished step.
    version: Manifest | None = None
    delta: Delta | None = None
    # The units that ended since the step before. They are added when it goes to the store.
    spans: list[Span] = []
    # The job's length then, on which the learning rate depended. A replay must use the same.
    planned_steps: int = 0
    # With `data.skip_solved`, the prompts' pass rates after this step.
    pass_rates: Manifest | None = None

    @property
    def stored_version(self) -> Manifest:
        """The folder that was written for the step's version: its delta, or else its snapshot."""
        assert self.version
        return self.delta.manifest if self.delta else self.version

    @property
    def version_folders(self) -> list[str]:
        """Every folder in the store that is needed to read the step's version."""
        bases = self.delta.bases if self.delta else []
        own = [self.version.folder] if self.version else []
        return [*bases, *own]


class Checkpoint(BaseModel):
    """The state of training after a step, from which the job can go on."""

    manifest: Manifest
    # The folders of the versions that sample the steps after it, which stay as long as it does.
    versions: list[str]
    permanent: bool = False


def rows_by_step(records: Iterable[Record]) -> list[Metrics]:
    """Returns a row for each step: `step`, and the metrics of its training and its evaluation."""
    rows: dict[int, Metrics] = {}
    for record in records:
        rows.setdefault(record.step, {"step": record.step}).update(record.metrics)
    return [rows[step] for step in sorted(rows)]
