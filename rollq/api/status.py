"""Describes jobs and workers as users see them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rollq.api.bottleneck import advice, limiting_stage
from rollq.api.following.notebook import status_html
from rollq.pipeline.system.sandbox.availability import SANDBOX
from rollq.schemas.job import REWARD_RANKING, STAGES, Stage
from rollq.schemas.metrics import Metrics
from rollq.schemas.plans import Plan, describe_plan
from rollq.workers.lifecycle.owners import RUN_KILLED, is_gone
from rollq.workers.plan.adverts import Advert
from rollq.workers.plan.failures.voting import failures_in
from rollq.workers.plan.outbox.delays import delays
from rollq.workers.plan.scheduling import unserved
from rollq.workers.plan.state import ACTIVE_STATES, JobState, State


@dataclass(frozen=True)
class JobStatus:
    """Where a job stands at one moment."""

    id: str
    name: str
    state: State
    # The last finished step, and how many the job is to take.
    step: int
    steps: int
    priority: int
    # Seconds since 1970.
    submitted_at: float
    # Why it failed, or was paused by a fault.
    error: str | None
    # The stop rule that ended it before its last step.
    stopped: str | None
    # Why a job that is queued or running makes no progress, if the cause is known.
    waiting: str | None
    warnings: list[str]
    # The worker that holds its optimiser.
    worker: str | None
    # The steps that can be branched from.
    checkpoints: list[int]
    # What it starts from, as ID@STEP: a branch's checkpoint, or the job in `model: job:ID`.
    parent: str | None
    # The trained step with the best evaluation.
    best_step: int | None
    # The metrics of the last finished step.
    metrics: Metrics
    # The stage that limited that step, and the same in words, with what would help.
    limiting_stage: Stage | None
    limited_by: str | None
    # The latest evaluation: `step` and its metrics. Empty if there has been none.
    evaluation: Metrics
    mlflow_experiment_id: str | None
    mlflow_run_id: str | None
    # Its plan of stages, and a sentence on what that does and why the job has it.
    plan: Plan = "separate"
    plan_reason: str = ""
    # The id of the job in `model: job:ID`. None for a branch.
    source_job: str | None = None
    # The KEY=VALUE arguments that it was submitted with.
    overrides: list[str] = field(default_factory=list)
    # The user who submitted it. None for a job of an earlier release.
    owner: str | None = None
    # The id of the sweep that it is part of.
    sweep: str | None = None
    # The metric that its evaluations are ranked by, and the best value of that.
    ranking_metric: str = REWARD_RANKING
    best_value: float | None = None

    @property
    def is_active(self) -> bool:
        """Whether the job is queued or running."""
        return self.state in ACTIVE_STATES

    @property
    def has_ended(self) -> bool:
        """Whether the job has succeeded, has failed or was cancelled."""
        return not self.is_active and self.state != "paused"

    def _repr_html_(self) -> str:
        """Shows the status as a notebook's result."""
        return status_html(self)


@dataclass(frozen=True)
class WorkerStatus:
    """What a live worker can do, and what it is doing."""

    id: str
    host: str
    pid: int
    stages: list[Stage]
    ranks: int
    has_vllm: bool
    # The job whose optimiser it holds.
    job: str | None
    # The jobs whose models it has loaded.
    loaded_jobs: list[str]
    # The unit that it is running.
    unit: str | None
    # The versions of its packages, by name.
    versions: dict[str, str]
    # What it has that a job may require, such as "vllm".
    offers: list[str] = field(default_factory=list)
    # The stages in which it stands aside, each with the error that other workers did not meet.
    sick: dict[Stage, str] = field(default_factory=dict)
    # Whether it has been drained or told to stop, and takes no new work.
    is_leaving: bool = False


@dataclass(frozen=True)
class LogLine:
    """One thing that happened to a job."""

    # Seconds since 1970.
    time: float
    text: str


def status_of(
    state: JobState, workers: Sequence[Advert] | None = None, *, is_lost: bool = False
) -> JobStatus:
    """Makes a job's status from its state and the live workers, which are None if unknown.

    `is_lost` says that the state is the store's, and that the ledger should have had it.
    """
    abandoned = _why_abandoned(state, is_lost=is_lost)
    current: State = "failed" if abandoned else state.state
    has_failed = current == "failed"
    has_finished_a_step = state.step > state.first_step
    metrics = state.records[state.step].metrics if has_finished_a_step else {}
    evaluation = state.evaluations.get(state.evaluated_step)
    _best_step, best_value = state.best_evaluation or (None, None)
    return JobStatus(
        id=state.id,
        name=state.name,
        state=current,
        step=state.step,
        steps=state.steps,
        priority=state.priority,
        submitted_at=state.submitted_at,
        error=abandoned or state.error,
        stopped=state.stopped,
        waiting=_why_waiting(state, workers) if state.is_active and not has_failed else None,
        warnings=[*state.warnings.values(), *delays(state)],
        worker=state.holder.worker if state.holder and not has_failed else None,
        checkpoints=sorted(state.checkpoints),
        parent=state.parent,
        best_step=state.best_step,
        metrics=metrics,
        limiting_stage=limiting_stage(state, metrics),
        limited_by=advice(state, metrics),
        evaluation={"step": evaluation.step, **evaluation.metrics} if evaluation else {},
        mlflow_experiment_id=state.tracking.experiment_id,
        mlflow_run_id=state.tracking.run_id,
        plan=state.plan,
        plan_reason=describe_plan(
            state.plan, state.why_separate, "generate" in state.loading_stages
        ),
        source_job=state.origin.job_id if state.origin else None,
        overrides=list(state.overrides),
        owner=state.submitted_by,
        sweep=state.sweep,
        ranking_metric=state.ranking_metric,
        best_value=best_value,
    )


def worker_status(advert: Advert) -> WorkerStatus:
    same_fields = advert.model_dump(include=set(WorkerStatus.__annotations__))
    has_vllm = "vllm" in advert.offers
    return WorkerStatus(id=advert.worker, job=advert.held_job, has_vllm=has_vllm, **same_fields)


def _why_abandoned(state: JobState, *, is_lost: bool) -> str | None:
    """Explains why a job that looks active has nothing left to run it, if that is so."""
    if not state.is_active:
        return None
    if state.owner and is_gone(state.owner):
        cause = RUN_KILLED
    elif not state.owner and is_lost:
        cause = "Redis lost it"
    else:
        return None
    return f"{cause}. `rollq resume {state.id}` goes on from the store."


def _why_waiting(state: JobState, workers: Sequence[Advert] | None) -> str | None:
    """Explains why an active job makes no progress, if a cause is known."""
    if state.origin and state.origin.waiting:
        return state.origin.waiting
    if workers is None:
        if state.owner:
            return state.outage
        return "this is the store's copy, as there is no ROLLQ_REDIS_URL and no `rollq up`"
    stages = unserved(state, workers)
    if stages:
        names = [" with ".join([stage, *state.requires.get(stage, [])]) for stage in stages]
        # The stage without which it cannot even start comes first.
        listed = ", ".join(sorted(names, key=lambda name: name != "update"))
        fix = "start one with `rollq worker start`"
        if any(SANDBOX in state.requires.get(stage, []) for stage in stages):
            fix += (
                " where bubblewrap works. `make install` provides that, and `rollq doctor` on a "
                "worker's machine says what is wrong there"
            )
        return f"no worker serves {listed}: {fix}"
    if state.outage:
        return state.outage
    trouble = _trouble_with_workers(state, workers)
    if trouble:
        return trouble
    if state.holder is None:
        all_busy = all(advert.held_job for advert in workers if "update" in advert.stages)
        return "every worker that serves update holds another job" if all_busy else "to be taken"
    if state.holder.worker not in {advert.worker for advert in workers}:
        return f"{state.holder.worker} stopped answering, and another worker will take over"
    if state.yielding:
        return "for its checkpoint, to hand its worker back"
    return None


def _trouble_with_workers(state: JobState, workers: Sequence[Advert]) -> str | None:
    """Explains the failures for which a job waits, if every stage is served."""
    for stage in map(state.served_as, STAGES):
        serving = [advert for advert in workers if advert.serves(stage, state.requires)]
        if all(stage in advert.sick for advert in serving):
            example = f"{serving[0].worker}: {serving[0].sick[stage]}"
            return f"every worker that serves {stage} stands aside, such as {example}"
    failures = [vote for stage in STAGES for vote in failures_in(state, stage)]
    if failures:
        vote = failures[-1]
        return f"to try {vote.unit.key} again, which failed on {vote.worker}: {vote.cause}"
    return None
