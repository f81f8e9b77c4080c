"""`rollq doctor`: tests the set-up, and says what to change."""

from collections.abc import Iterator

from rollq.cli.doctor.pool import examine_workers
from rollq.cli.doctor.queue import examine_redis
from rollq.cli.doctor.store import try_store
from rollq.cli.doctor.tracking import try_mlflow
from rollq.local.stack import find_redis_server
from rollq.pipeline.preflight.gpu_findings import examine_gpus
from rollq.pipeline.system.sandbox.availability import bubblewrap_problem
from rollq.schemas.errors import RollqError, describe
from rollq.schemas.findings import Finding
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.settings import Settings
from rollq.workers.store.store import Store


def examine(settings: Settings) -> Iterator[Finding]:
    """Tests the store, MLflow, GPUs, sandbox, Redis and workers, and yields each finding."""
    store_ids = None
    try:
        store = Store(settings.store_url)
        yield try_store(store)
        store_ids = store.identities()
    except (RollqError, OSError) as error:
        yield Finding("problem", "store", f"{describe(error)} Set ROLLQ_STORE to a writable place.")
    yield try_mlflow(settings)
    yield from _examine_own_gpus()
    yield _examine_own_sandbox()
    if not settings.redis_url:
        fix = (
            "`rollq up` starts one"
            if find_redis_server()
            else "install redis-server for `rollq up`"
        )
        yield Finding("warning", "redis", f"There is no queue: set ROLLQ_REDIS_URL, or {fix}.")
        return
    try:
        yield from examine_redis(settings.redis_url)
        ledger = RedisLedger(settings.redis_url)
        yield from examine_workers(ledger.live_workers(), store_ids, settings)
    except RollqError as error:
        yield Finding("problem", "redis", describe(error))


def _examine_own_gpus() -> Iterator[Finding]:
    is_found = False
    for finding in examine_gpus():
        is_found = True
        yield finding._replace(text=f"This machine: {finding.text}")
    if not is_found:
        yield Finding("ok", "driver", "This machine: No GPU is visible, so it computes on the CPU.")


def _examine_own_sandbox() -> Finding:
    problem = bubblewrap_problem()
    if problem is None:
        return Finding("ok", "sandbox", "This machine: bubblewrap can run a model's code.")
    text = f"This machine: The `code` reward and the `python` tool cannot run, as {problem}"
    return Finding("warning", "sandbox", text)
