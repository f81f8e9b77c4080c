"""The Celery app. A message names a unit and only wakes a worker: the ledger decides the rest."""

from collections.abc import Callable

from celery import Celery

from rollq.schemas.job import STAGES, Stage
from rollq.workers.daemon.broker import broker_settings
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Kind, Unit


def create_app(redis_url: str, run_unit: Callable[[str, Unit], None]) -> Celery:
    """Returns an app with a task for each stage, which calls `run_unit` with a job and a unit."""
    app = Celery("rollq", set_as_current=False)
    app.conf.update(broker_settings(redis_url))
    app.conf.update(
        accept_content=["json"],
        task_serializer="json",
        task_ignore_result=True,
        # Together these keep a busy worker from taking a message that an idle one could.
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        worker_disable_prefetch=True,
        worker_redirect_stdouts=False,
        worker_hijack_root_logger=False,
    )

    def register(stage: Stage) -> None:
        def task(job_id: str, step: int, batch: int, kind: Kind = "train") -> None:
            run_unit(job_id, Unit(stage, step, batch, kind))

        app.task(task, name=task_name(stage), shared=False, lazy=False)

    for stage in STAGES:
        register(stage)
    return app


def task_name(stage: Stage) -> str:
    return f"rollq.{stage}"


def queue_name(stage: Stage, worker: str, *, vllm: bool = False) -> str:
    """Returns the name of a stage's queue. Only that of the updates is private to the worker."""
    if stage == "update":
        return f"rollq.update.{worker}"
    return f"rollq.{stage}.vllm" if vllm else f"rollq.{stage}"


def queue_for(state: JobState, unit: Unit) -> str:
    """Returns the queue for a unit's message: the holder's for an update, or else its stage's."""
    holder = state.holder.worker if state.holder else ""
    return queue_name(unit.stage, holder, vllm=unit.stage in state.vllm_stages)
