"""All that the ledger knows about a job. Times are seconds on the ledger's clock."""

# Pydantic copies mutable defaults, but ruff cannot see that `Stored` is one of its models.
# ruff: noqa: RUF012

import math
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, InstanceOf

from rollq.pipeline.metrics.symptoms import REWARD, History
from rollq.schemas.job import REWARD_RANKING, Stage
from rollq.schemas.metrics import LOADING_STAGES
from rollq.schemas.plans import Plan, served_as
from rollq.schemas.sections.model import WantedStep
from rollq.schemas.sections.recovery import CheckpointConfig, UnitConfig
from rollq.schemas.sections.section import Dtype, EngineName
from rollq.schemas.sections.watching import StopRule, Symptom
from rollq.workers.plan.leases import Lease
from rollq.workers.plan.outbox.tracking import Tracking, lanes_with_work
from rollq.workers.plan.records import Checkpoint, Manifest, Record, StepRecord, Stored
from rollq.workers.plan.units import BATCH_STAGES, Kind, Span, Unit, Units
from rollq.workers.plan.upgrading import upgraded

Ending = Literal["succeeded", "failed", "cancelled"]
State = Literal["queued", "running", "paused", Ending]
ACTIVE_STATES: tuple[State, ...] = ("queued", "running")

# The training reward is smoothed over this many steps, all of which `history` keeps.
RECENT_STEPS = 10


class Runtime(BaseModel):
    """The settings of a job that depend on the device, as resolved when it first started."""

    dtype: Dtype
    engine: EngineName
    # None in a state that an earlier release wrote, whose job has a number of its own.
    micro_batch_tokens: int | None = None


class Owner(BaseModel):
    """The `rollq run` process in which, or under which, a job's ledger lives."""

    host: str
    pid: int
    created: float
    # The URL of its private Redis. None if it runs inline.
    redis_url: str | None = None


class Event(BaseModel):
    """A line of a job's history, for the user to read."""

    time: float
    text: str


class Sampling(BaseModel):
    """The batches that a step or an evaluation has begun."""

    kind: Kind
    step: int
    batches: int = 0
    # False while dynamic sampling may add a round.
    is_complete: bool = False


class Origin(BaseModel):
    """The other job whose model a job starts from, and how far the job is with getting that."""

    job_id: str
    # As the job file has it.
    wanted: WantedStep
    # What the job waits for, until the step is known and its version is in the store.
    waiting: str | None = None
    step: int | None = None
    # The job's own copy of that version, as a model.
    model: Manifest | None = None


class Vote(BaseModel):
    """A worker's failure that is not yet known to be the worker's or the job's."""

    worker: str
    unit: Unit
    cause: str
    # Such as the error's class. Failures of one kind are taken for the same.
    kind: str = ""
    host: str = ""
    # Whether the worker has done other units of this stage of the job.
    is_proven: bool = False
    # Whether the job's own code raised it, and it is no error of a machine.
    is_in_job_code: bool = False


class JobState(Stored):
    """The document that the ledger keeps for a job, and that every transition edits."""

    # By default a NaN in `history` would be written as null, which could not be read back.
    model_config = ConfigDict(ser_json_inf_nan="strings")

    format: int = 2
    id: str
    name: str
    priority: int = 0
    submitted_at: float = 0.0
    owner: Owner | None = None
    # The user who submitted it. None in a state that an earlier release wrote.
    submitted_by: str | None = None
    # The id that the jobs of one sweep have in common.
    sweep: str | None = None
    # The KEY=VALUE arguments as typed at submit, for the name of its MLflow run.
    overrides: list[str] = []
    # The ID@STEP that a branch starts from, and that step.
    parent: str | None = None
    first_step: int = 0
    # For a job whose model is `job:ID`. Its `parent` is that job too.
    origin: Origin | None = None

    # What the planner needs of the job file.
    steps: int
    batches_per_step: int
    staleness: int
    # The defaults of these two are for a state that an earlier release wrote.
    plan: Plan = "separate"
    why_separate: str | None = "the release that it was submitted with had no other plan"
    prompts_per_step: int = 1
    sampling_rounds: int = 1
    # 0 for a job without evaluation.
    eval_every: int = 0
    eval_batches: int = 0
    eval_stages: tuple[Stage, ...] = BATCH_STAGES["eval"]
    # The metric of an evaluation by which the best step is chosen.
    ranking_metric: str = REWARD_RANKING
    # The stages that run a version of the weights.
    loading_stages: tuple[Stage, ...] = LOADING_STAGES
    # What a worker must offer to run each stage.
    requires: dict[Stage, list[str]] = {}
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
    # Why the latest attempt could not reach a server, until one commits.
    outage: str | None = None
    warnings: dict[str, str] = {}
    # The first and the latest values of the metrics that warnings go by.
    history: History = {}
    # For each stop rule that has not fired, by position, how often in a row it has been met.
    streaks: dict[int, int] = {}
    # Why the job ends at the present step, before its last.
    stopped: str | None = None
    events: list[Event] = []
    runtime: Runtime | None = None
    # When the job last left the queue, and that or the end of its latest step.
    running_since: float = 0.0
    progressed_at: float = 0.0

    # The worker that holds the optimiser, and whether it is to checkpoint and let go.
    holder: Lease | None = None
    yielding: bool = False
    # The stages that only the holder serves, from its memory. They need not wait for a version.
    unshared: list[Stage] = []
    # The last finished step.
    step: int = 0
    # The ledger keeps these apart from the document, and the store does not keep them.
    units: InstanceOf[Units] = Field(default_factory=Units, exclude=True)
    samplings: list[Sampling] = []
    votes: list[Vote] = []
    # The latest finished steps: those whose version is still needed or whose record is not stored.
    records: dict[int, StepRecord] = {}
    # The last step whose record is in the store.
    archived_step: int = 0
    # The latest evaluation, and earlier ones whose record is not stored.
    evaluations: dict[int, Record] = {}
    # The trained step with the best evaluation, whose version is kept, and its ranking metric.
    best: tuple[int, float] | None = None
    # The steps whose versions are kept because other jobs start from them.
    pinned: list[int] = []
    checkpoints: dict[int, Checkpoint] = {}
    checkpoint_due: bool = False
    # When the latest checkpoint was committed, and how long it took to write.
    checkpointed_at: float = 0.0
    checkpoint_seconds: float = 0.0
    tracking: Tracking = Tracking()

    @classmethod
    def upgrade(cls, document: dict[str, Any]) -> dict[str, Any]:
        return upgraded(document)

    def served_as(self, stage: Stage) -> Stage:
        """Returns the stage that a worker must serve to run the job's units of this stage."""
        return served_as(self.plan, stage)

    def stages_of(self, kind: Kind) -> tuple[Stage, ...]:
        """Returns the stages that each batch goes through before the update unit of its kind."""
        return self.eval_stages if kind == "eval" else BATCH_STAGES[kind]

    def is_better(self, value: float, other: float) -> bool:
        """Returns whether one value of the ranking metric is better than another."""
        return value > other if self.ranking_metric == REWARD_RANKING else value < other

    def is_fused(self, unit: Unit) -> bool:
        """Returns whether the unit is a logprob unit that the holder runs on its own weights."""
        return self.served_as(unit.stage) != unit.stage

    @property
    def spans(self) -> list[Span]:
        """The spans of the units that ended since the last finished step."""
        return self.units.spans_of(self.step + 1)

    @property
    def evaluated_step(self) -> int:
        """The last step that has been evaluated, or -1."""
        return max(self.evaluations, default=-1)

    @property
    def published_step(self) -> int:
        """The last step whose version is in the store."""
        record = self.records.get(self.step)
        is_unpublished = record is not None and record.version is None
        return self.step - 1 if is_unpublished else self.step

    @property
    def best_step(self) -> int | None:
        """The trained step with the best evaluation, if there is one."""
        if self.best is None:
            return None
        step, _mean = self.best
        return step

    @property
    def best_evaluation(self) -> tuple[int, float] | None:
        """The step and the value that the job is ranked by. One without steps has only step 0."""
        if self.steps:
            return self.best
        record = self.evaluations.get(self.evaluated_step)
        value = record.metrics.get(self.ranking_metric) if record else None
        return None if value is None else (self.evaluated_step, value)

    @property
    def recent_reward(self) -> float | None:
        """The mean training reward of the later half of the steps, and at most RECENT_STEPS."""
        latest = (record.metrics.get(REWARD) for record in self.records.values())
        # A state of an earlier release may have no history of it.
        rewards = self.history.get(REWARD) or [one for one in latest if one is not None]
        if not rewards:
            return None
        count = min(RECENT_STEPS, math.ceil(len(rewards) / 2))
        return sum(rewards[-count:]) / count

    @property
    def marked_steps(self) -> set[int]:
        """The steps whose versions stay, with or without a checkpoint: the best and the pinned."""
        return {*self.pinned, *filter(None, [self.best_step])}

    @property
    def awaits_source(self) -> bool:
        """Whether the job waits for another to get to the version that it starts from."""
        return self.origin is not None and self.origin.step is None

    @property
    def lacks_model(self) -> bool:
        """Whether the job starts from another's version, and has no copy of that yet."""
        return self.origin is not None and self.origin.model is None

    @property
    def kept_steps(self) -> list[int]:
        """The steps whose version can be exported."""
        steps = {*self.checkpoints, *self.marked_steps, self.published_step}
        return sorted(step for step in steps if self.first_step < step <= self.published_step)

    @property
    def last_step(self) -> int:
        """The step at which the job is to end, which a stop rule may have brought forward."""
        return self.step if self.stopped else self.steps

    @property
    def is_active(self) -> bool:
        """Whether the job is queued or running."""
        return self.state in ACTIVE_STATES

    @property
    def has_ended(self) -> bool:
        """Whether the job has succeeded, failed or been cancelled."""
        return not self.is_active and self.state != "paused"

    @property
    def is_logged(self) -> bool:
        """Whether MLflow and the job's webhook have all that there is."""
        return not lanes_with_work(self)

    @property
    def is_at_rest(self) -> bool:
        """Whether the job needs nothing of any worker but, if it is queued, to be taken."""
        return self.state != "running" and self.holder is None and self.is_logged
