"""The Celery app. A message names a unit and only wakes a worker: the ledger decides the rest."""

from collections.abc import Callable
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from celery import Celery

from rollq.schemas.job import STAGES, Stage
from rollq.workers.plan.state import JobState, Kind, Unit


def create_app(redis_url: str, run_unit: Callable[[str, Unit], None]) -> Celery:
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


def queue_name(stage: Stage, worker: str, vllm: bool = False) -> str:
    """An update goes to the worker that holds the optimiser, and any other unit to its stage."""
    return f"rollq.update.{worker}" if stage == "update" else f"rollq.{stage}{'.vllm' * vllm}"


def queue_for(state: JobState, unit: Unit) -> str:
    holder = state.holder.worker if state.holder else ""
    return queue_name(unit.stage, holder, unit.stage in state.vllm_stages)


def broker_url(redis_url: str) -> str:
    """The same Redis in Celery's spelling, which is not redis-py's."""
    parts = urlsplit(redis_url)
    scheme, query = parts.scheme, dict(parse_qsl(parts.query))
    path, netloc = parts.path, parts.netloc
    if "password" in query:
        # Where Celery looks for it, and masks it in its logs.
        login = [quote(query.pop(key, ""), safe="") for key in ("username", "password")]
        netloc = f"{':'.join(login)}@{netloc.rpartition('@')[2]}"
    if scheme == "unix":
        scheme, query["virtual_host"] = "redis+socket", query.pop("db", "0")
    elif "db" in query:
        path = f"/{query.pop('db')}"
    if scheme == "rediss":
        # Without this Celery accepts any certificate.
        query.setdefault("ssl_cert_reqs", "required")
    return f"{scheme}://{netloc}{path}" + (f"?{urlencode(query)}" if query else "")
