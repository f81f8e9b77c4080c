"""The Celery app. A message only wakes a worker: the ledger decides the rest."""

import itertools
from collections.abc import Callable, Sequence

from celery import Celery

from rollq.schemas.job import STAGES, Stage
from rollq.workers.daemon.broker import broker_settings
from rollq.workers.plan.adverts import Member
from rollq.workers.plan.listings import Listing
from rollq.workers.plan.planner import Opening

# Takes a message's job and stage, and how many more times it may be passed on.
OnMessage = Callable[[str, Stage, int], None]


def create_app(redis_url: str, on_message: OnMessage) -> Celery:
    """Returns an app with a task for each stage, which calls `on_message`."""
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
        # A message that an earlier release left behind also names a unit.
        def task(job_id: str, *unit: object, passes: int = 0) -> None:
            on_message(job_id, stage, passes)

        app.task(task, name=task_name(stage), shared=False, lazy=False)

    for stage in STAGES:
        register(stage)
    return app


def task_name(stage: Stage) -> str:
    return f"rollq.{stage}"


def queue_for(job: Listing, opening: Opening) -> str:
    """Returns the queue of the workers that may take the units of an opening."""
    if opening.holder_only:
        return _private_queue(job.holder or "")
    stage = opening.lane.stage
    return _shared_queue(stage, job.requires.get(stage, []))


def queues_of(worker: Member) -> list[str]:
    """Returns the queues that a worker listens to: all whose requirements it meets."""
    requirements = [
        some
        for count in range(len(worker.offers) + 1)
        for some in itertools.combinations(worker.offers, count)
    ]
    shared_stages = [stage for stage in worker.stages if stage != "update"]
    queues = [_shared_queue(stage, some) for stage in shared_stages for some in requirements]
    if "update" in worker.stages:
        queues.append(_private_queue(worker.worker))
    return queues


def _shared_queue(stage: Stage, requires: Sequence[str]) -> str:
    return ".".join(["rollq", stage, *sorted(requires)])


def _private_queue(worker: str) -> str:
    return f"rollq.update.{worker}"
