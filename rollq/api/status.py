"""Jobs and workers as users see them."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from rollq.api.bottleneck import advice, limiting_stage
from rollq.schemas.job import Stage
from rollq.schemas.metrics import Metrics
from rollq.workers.plan.adverts import Advert
from rollq.workers.plan.scheduling import unserved
from rollq.workers.plan.state import JobState, Owner, State


@dataclass(frozen=True)
class JobStatus:
    id: str
    name: str
    state: State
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
    # The steps that can be branched from, and for a branch its origin as ID@STEP.
    checkpoints: list[int]
    parent: str | None
    # The trained step with the highest eval/reward_mean.
    best_step: int | None
    # Of the last finished step.
    metrics: Metrics
    # The stage that limited that step, and the same in words, with what would help.
    limiting_stage: Stage | None
    limited_by: str | None
    # The latest evaluation: `step` and its metrics. Empty if there has been none.
    evaluation: Metrics
    mlflow_experiment_id: str | None
    mlflow_run_id: str | None

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def has_ended(self) -> bool:
        return not self.is_active and self.state != "paused"


@dataclass(frozen=True)
class WorkerStatus:
    id: str
    host: str
    pid: int
    stages: list[Stage]
    ranks: int
    has_vllm: bool
    # The job whose optimiser it holds, those whose models it holds, and the unit that it is on.
    job: str | None
    loaded_jobs: list[str]
    unit: str | None
    versions: dict[str, str]


@dataclass(frozen=True)
class LogLine:
    # Seconds since 1970.
    time: float
    text: str


def status_of(
    state: JobState, workers: Sequence[Advert] | None = None, is_lost: bool = False
) -> JobStatus:
    """`is_lost` says that the state is the store's, and that the ledger should have had it."""
    current, error = state.state, state.error
    if state.is_active and (is_gone(state.owner) if state.owner else is_lost):
        cause = "The `rollq run` that it belonged to was killed" if state.owner else "Redis lost it"
        current, error = "failed", f"{cause}. `rollq resume {state.id}` goes on from the store."
    warnings = list(state.warnings.values())
    if state.tracking.error:
        warnings.append(
            f"MLflow is behind, as logging to it failed ({state.tracking.error}). Check "
            "MLFLOW_TRACKING_URI and the server. `rollq export` has every metric."
        )
    metrics = state.records[state.step].metrics if state.step > state.first_step else {}
    latest = state.evaluations.get(state.evaluated_step)
    return JobStatus(
        id=state.id,
        name=state.name,
        state=current,
        step=state.step,
        steps=state.steps,
        priority=state.priority,
        submitted_at=state.submitted_at,
        error=error,
        stopped=state.stopped,
        waiting=_why_waiting(state, workers) if state.is_active and current != "failed" else None,
        warnings=warnings,
        worker=state.holder.worker if state.holder and current != "failed" else None,
        checkpoints=sorted(state.checkpoints),
        parent=state.parent,
        best_step=state.best_step,
        metrics=metrics,
        limiting_stage=limiting_stage(metrics),
        limited_by=advice(state, metrics),
        evaluation={"step": latest.step, **latest.metrics} if latest else {},
        mlflow_experiment_id=state.tracking.experiment_id,
        mlflow_run_id=state.tracking.run_id,
    )


def worker_status(advert: Advert) -> WorkerStatus:
    shared = advert.model_dump(include=set(WorkerStatus.__annotations__))
    return WorkerStatus(id=advert.worker, job=advert.held_job, **shared)


def this_process() -> Owner:
    process = psutil.Process()
    return Owner(host=socket.gethostname(), pid=process.pid, created=process.create_time())


def is_here(owner: Owner) -> bool:
    return owner.host == socket.gethostname()


def is_gone(owner: Owner) -> bool:
    if not is_here(owner):
        return False
    try:
        process = psutil.Process(owner.pid)
        # A process id is used again, and a start time moves a little when the clock is set.
        reused = abs(process.create_time() - owner.created) > 60
        return reused or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _why_waiting(state: JobState, workers: Sequence[Advert] | None) -> str | None:
    if workers is None:
        unknown = "this is the store's copy, as there is no ROLLQ_REDIS_URL and no `rollq up`"
        return state.outage if state.owner else unknown
    if stages := unserved(state, workers):
        names = [f"{stage} with vLLM" if stage in state.vllm_stages else stage for stage in stages]
        # The stage without which it cannot even start comes first.
        listed = ", ".join(sorted(names, key=lambda name: name != "update"))
        return f"no worker serves {listed}: start one with `rollq worker start`"
    if state.outage:
        return state.outage
    if state.holder is None:
        busy = all(worker.held_job for worker in workers if "update" in worker.stages)
        return "every worker that serves update holds another job" if busy else "to be taken"
    if state.holder.worker not in {worker.worker for worker in workers}:
        return f"{state.holder.worker} stopped answering, and another worker will take over"
    return "for its checkpoint, to hand its worker back" if state.yielding else None
