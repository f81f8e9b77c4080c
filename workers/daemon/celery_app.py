"""The Celery app. A message names a unit and only wakes a worker: the ledger decides the rest."""

from collections.abc import Callable
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from celery import Celery

from rollq.schemas.job import STAGES, Stage
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Kind, Unit


def create_app(redis_url: str, run_unit: Callable[[str, Unit], None]) -> Celery:
    """Returns an app with a task for each stage, which calls `run_unit` with a job and a unit."""
    app = Celery("rollq", broker=broker_url(redis_url), set_as_current=False)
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
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        # Lost messages are dispatched again from the ledger, so Celery need not keep copies.
        broker_transport_options={
            "ack_emulation": False,
            # Else a connection that a partition has cut is waited on for ever.
            "socket_timeout": 10,
            "socket_connect_timeout": 5,
            "socket_keepalive": True,
        },
        task_publish_retry=False,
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


def broker_url(redis_url: str) -> str:
    """Returns the URL of the same Redis in Celery's spelling, which is not redis-py's."""
    parts = urlsplit(redis_url)
    scheme = parts.scheme
    netloc = parts.netloc
    path = parts.path
    query = dict(parse_qsl(parts.query))
    if "password" in query:
        # It moves to where Celery looks for it, and masks it in its logs.
        username = quote(query.pop("username", ""), safe="")
        password = quote(query.pop("password"), safe="")
        _login, _, host = netloc.rpartition("@")
        netloc = f"{username}:{password}@{host}"
    if scheme == "unix":
        scheme = "redis+socket"
        query["virtual_host"] = query.pop("db", "0")
    elif "db" in query:
        path = f"/{query.pop('db')}"
    if scheme == "rediss":
        # Without this Celery accepts any certificate.
        query.setdefault("ssl_cert_reqs", "required")
    url = f"{scheme}://{netloc}{path}"
    return f"{url}?{urlencode(query)}" if query else url
