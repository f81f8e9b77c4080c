"""All that the ledger knows about a job. Times are seconds on the ledger's clock."""

from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, Field, TypeAdapter, field_serializer

from rollq.pipeline.metrics.symptoms import History
from rollq.schemas.errors import RollqError
from rollq.schemas.job import Stage
from rollq.schemas.metrics import Metrics
from rollq.schemas.report import Report
from rollq.schemas.sections.recovery import CheckpointConfig, UnitConfig
from rollq.schemas.sections.section import Dtype, EngineName
from rollq.schemas.sections.watching import StopRule, Symptom
from rollq.workers.faults import Corrupt
from rollq.workers.plan.leases import Fenced
from rollq.workers.plan.leases import Lease as Lease

FORMAT = 1

Ending = Literal["succeeded", "failed", "cancelled"]
State = Literal["queued", "running", "paused", Ending]
# Besides training, an update unit gathers an evaluation, or writes a version or a checkpoint.
Kind = Literal["train", "eval", "version", "checkpoint"]


class _Format(BaseModel):
    format: int


class Stored(BaseModel):
    """A JSON document that carries its format's version."""

    format: int = FORMAT

    @classmethod
    def parse(cls, text: str | bytes, origin: str) -> Self:
        try:
            if (number := _Format.model_validate_json(text).format) > FORMAT:
                raise RollqError(f"{origin} has format {number}. Upgrade rollq to read it.")
            return cls.model_validate_json(text)
        except ValueError as error:
            raise Corrupt(f"{origin} is corrupt. Restore it from a backup.") from error


class Unit(NamedTuple):
    stage: Stage
    step: int
    # Always 0 for the update, which takes every batch of its step.
    batch: int = 0
    kind: Kind = "train"

    @property
    def key(self) -> str:
        return f"{'' if self.kind == 'train' else self.kind}{self.step}.{self.batch}.{self.stage}"


class UnitState(BaseModel):
    ready_at: float
    dispatched_at: float | None = None
    lease: Lease | None = None
    wait_seconds: float = 0.0
    retries: int = 0
    # Set by the commit. `output` is the fence under which the batch was written.
    output: str | None = None
    report: Report | None = None


_UNITS = TypeAdapter(dict[str, UnitState])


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


class Delta(BaseModel):
    """What the store has in place of a version's own files: their changes since the one before."""

    manifest: Manifest
    # The folders that it builds on, one for each step before it, from a snapshot on.
    bases: list[str]


class Span(NamedTuple):
    """The time that a worker spent on a unit."""

    unit: Unit
    worker: str
    start: float
    end: float


class StepRecord(Record):
    # None until it is published. That can only be so for the last finished step.
    version: Manifest | None = None
    delta: Delta | None = None
    # The units that ended since the step before. The ledger drops them once the store has them.
    spans: list[Span] = []
    # The job's length then, on which the learning rate depended. A replay must use the same.
    planned_steps: int = 0

    @property
    def stored_version(self) -> Manifest:
        assert self.version
        return self.delta.manifest if self.delta else self.version

    @property
    def version_folders(self) -> list[str]:
        """All that its version needs of the store."""
        own = [self.version.folder] if self.version else []
        return [*(self.delta.bases if self.delta else []), *own]


class Checkpoint(BaseModel):
    manifest: Manifest
    # The folders of the versions that sample the steps after it, which stay as long as it does.
    versions: list[str]
    permanent: bool = False


class Runtime(BaseModel):
    """What `auto` came to mean when the job first started."""

    dtype: Dtype
    engine: EngineName


class Owner(BaseModel):
    """The `rollq run` process in which, or under which, a job's ledger lives."""

    host: str
    pid: int
    created: float
    # Of its private Redis, unless it runs inline.
    redis_url: str | None = None


class Event(BaseModel):
    time: float
    text: str


class Tracking(BaseModel):
    """How far MLflow has got. What the job has committed beyond that is its outbox."""

    step: int = 0
    evaluated_step: int = -1
    changes: int = 0
    experiment_id: str | None = None
    run_id: str | None = None
    lease: Lease | None = None
    error: str | None = None
    # When the workers' system metrics were last logged.
    sampled_at: float = 0.0


class JobState(Stored):
    id: str
    name: str
    priority: int = 0
    submitted_at: float = 0.0
    owner: Owner | None = None
    # As typed at submit, for the name of its run.
    overrides: list[str] = []
    # For a branch: ID@STEP, and that step.
    parent: str | None = None
    first_step: int = 0

    # What the planner needs of the job file.
    steps: int
    batches_per_step: int
    staleness: int
    prompts_per_step: int = 1
    sampling_rounds: int = 1
    # 0 for a job without evaluation.
    eval_every: int = 0
    eval_batches: int = 0
    vllm_stages: list[Stage] = []
    checkpoint: CheckpointConfig = CheckpointConfig()
    unit: UnitConfig = UnitConfig()
    stop: list[StopRule] = []
    mute: list[Symptom] = []
    # Whether the algorithm learns only from differences within a group.
    in_groups: bool = True

    state: State = "queued"
    # How often `state` has changed, and how often the ledger was rebuilt from the store.
    changes: int = 0
    restores: int = 0
    error: str | None = None
    # Why the latest attempt could not reach the store, until one does.
    outage: str | None = None
    warnings: dict[str, str] = {}
    # The first and the latest values of the metrics that warnings go by.
    history: History = {}
    # For each stop rule that has not fired, by position, how often in a row it has held.
    streaks: dict[int, int] = {}
    # Why the job ends at the present step, before its last.
    stopped: str | None = None
    events: list[Event] = []
    runtime: Runtime | None = None
    # When the job last started, or else when its latest step ended.
    progressed_at: float = 0.0
    # When any worker last looked at it.
    seen_at: float = 0.0

    # The worker that holds the optimiser, and whether it is to checkpoint and let go.
    holder: Lease | None = None
    yielding: bool = False
    # The stages that only it serves, from its own memory: they need not wait for a version.
    unshared: list[Stage] = []
    # The last finished step, and the units of later ones by key.
    step: int = 0
    units: dict[str, UnitState] = {}
    # The latest finished steps: those whose version is still needed or whose record is not stored.
    records: dict[int, StepRecord] = {}
    archived_step: int = 0
    # Of the units that ended since the last finished step.
    spans: list[Span] = []
    # The latest evaluation, and earlier ones whose record is not stored.
    evaluations: dict[int, Record] = {}
    # The trained step with the highest eval/reward_mean, whose version is kept, and that mean.
    best: tuple[int, float] | None = None
    checkpoints: dict[int, Checkpoint] = {}
    checkpoint_due: bool = False
    checkpointed_at: float = 0.0
    tracking: Tracking = Tracking()

    @field_serializer("units")
    def _without_defaults(self, units: dict[str, UnitState]) -> object:
        """The whole document is sent at every change, and most of it is these."""
        return _UNITS.dump_python(units, exclude_defaults=True, by_alias=True)

    @property
    def evaluated_step(self) -> int:
        return max(self.evaluations, default=-1)

    @property
    def published_step(self) -> int:
        """The last step whose version is in the store."""
        return self.step - (self.step in self.records and self.records[self.step].version is None)

    @property
    def best_step(self) -> int | None:
        return self.best[0] if self.best else None

    @property
    def kept_steps(self) -> list[int]:
        """Those whose version can be exported."""
        steps = {*self.checkpoints, self.best_step or 0, self.published_step}
        return sorted(step for step in steps if self.first_step < step <= self.published_step)

    @property
    def last_step(self) -> int:
        return self.step if self.stopped else self.steps

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def has_ended(self) -> bool:
        return not self.is_active and self.state != "paused"

    @property
    def is_logged(self) -> bool:
        """Whether MLflow has all that there is. A job that never started has no run there."""
        logged = self.tracking.step, self.tracking.evaluated_step, self.tracking.changes
        due = self.published_step, self.evaluated_step, self.changes
        return self.runtime is None or logged == due

    @property
    def is_at_rest(self) -> bool:
        """Whether it needs nothing of any worker but, if it is queued, to be taken."""
        return self.state != "running" and self.holder is None and self.is_logged
