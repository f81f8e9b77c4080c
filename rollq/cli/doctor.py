"""`rollq doctor`: tests the set-up, and says what to change."""

import contextlib
import secrets
import shutil
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from rollq.local.stack import find_redis_server
from rollq.pipeline.preflight.gpu_findings import examine_gpus
from rollq.pipeline.system.packages import package_versions
from rollq.schemas.errors import RollqError, describe
from rollq.schemas.findings import Finding
from rollq.schemas.job import STAGES
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.plan.adverts import Advert
from rollq.workers.settings import Settings
from rollq.workers.store.store import Store
from rollq.workers.tracking.mlflow_setup import connect, local_folder

LOW_DISK_BYTES = 5 * 10**9
# The share of its `maxmemory` above which Redis counts as nearly full.
NEARLY_FULL = 0.9
NOT_LET_IN = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


def examine(settings: Settings) -> Iterator[Finding]:
    """Tests the store, MLflow, GPUs, Redis and the workers, and yields each finding as it comes."""
    store_ids = None
    try:
        store = Store(settings.store_url)
        yield _try_store(store)
        store_ids = store.identities()
    except (RollqError, OSError) as error:
        yield Finding("problem", "store", f"{describe(error)} Set ROLLQ_STORE to a writable place.")
    yield _try_mlflow(settings)
    yield from _examine_own_gpus()
    if not settings.redis_url:
        fix = (
            "`rollq up` starts one"
            if find_redis_server()
            else "install redis-server for `rollq up`"
        )
        yield Finding("warning", "redis", f"There is no queue: set ROLLQ_REDIS_URL, or {fix}.")
        return
    try:
        ledger = RedisLedger(settings.redis_url)
        problems = list(_redis_problems(ledger.info(), settings.redis_url))
        yield from problems
        if not problems:
            yield Finding("ok", "redis", "It evicts nothing, and keeps its writes.")
        yield from _examine_workers(ledger.live_workers(), store_ids, settings)
    except RollqError as error:
        yield Finding("problem", "redis", describe(error))


def _try_store(store: Store) -> Finding:
    """Writes a file to the store and reads it back, and looks at the free space."""
    path = f"probe-{secrets.token_hex(4)}"
    store.write(path, b"probe")
    try:
        if store.read(path) != b"probe":
            raise RollqError("It gave back something other than was written.")
    finally:
        with contextlib.suppress(RollqError):
            store.delete(path)
    if store.local_folder:
        free = shutil.disk_usage(store.local_folder).free
        if free < LOW_DISK_BYTES:
            text = f"Only {free / 1e9:.1f} GB are free. Use `rollq rm`."
            return Finding("warning", "store", text)
    return Finding("ok", "store", "It can be written and read.")


def _try_mlflow(settings: Settings) -> Finding:
    try:
        connect(settings).search_experiments(max_results=1)
    except Exception as error:
        return Finding("problem", "mlflow", f"{describe(error)[:200]} {_fix_for_mlflow(error)}")
    where = settings.tracking_page if settings.tracking_uri else local_folder(settings)
    return Finding("ok", "mlflow", f"It answers, at {where}." if where else "It answers.")


def _fix_for_mlflow(error: Exception) -> str:
    from mlflow.exceptions import MlflowException

    if "Invalid Host header" in str(error):
        return "Add this host name, as NAME:*, to the server's --allowed-hosts."
    if isinstance(error, MlflowException) and error.get_http_status_code() in NOT_LET_IN:
        return (
            "Correct MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, "
            "or MLFLOW_TRACKING_TOKEN."
        )
    return "Start it, or correct MLFLOW_TRACKING_URI."


def _examine_own_gpus() -> Iterator[Finding]:
    is_found = False
    for finding in examine_gpus():
        is_found = True
        yield finding._replace(text=f"This machine: {finding.text}")
    if not is_found:
        yield Finding("ok", "driver", "This machine: No GPU is visible, so it computes on the CPU.")


def _redis_problems(info: dict[str, Any], url: str) -> Iterator[Finding]:
    """Yields what is wrong with a Redis, going by its URL and its reply to INFO."""
    policy = info.get("maxmemory_policy")
    if policy != "noeviction":
        text = f"With the policy {policy} it may drop a job. Set `maxmemory-policy noeviction`."
        yield Finding("problem", "redis", text)
    if not info.get("aof_enabled"):
        yield Finding("problem", "redis", "A restart would lose the queue. Set `appendonly yes`.")
    if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
        yield Finding("problem", "redis", "It cannot write to its disk. Free space there.")
    memory_limit = info.get("maxmemory", 0)  # 0 is no limit.
    if memory_limit > 0 and info.get("used_memory", 0) > NEARLY_FULL * memory_limit:
        yield Finding("problem", "redis", "It is nearly full. Raise `maxmemory`.")
    parts = urlsplit(url)
    has_password = parts.password or "password=" in parts.query
    if parts.scheme != "unix" and not has_password:
        text = "It has no password, and whoever can write to it can run code on the workers."
        yield Finding("warning", "redis", f"{text} Set `requirepass`.")


def _examine_workers(
    workers: Sequence[Advert], store_ids: Sequence[str] | None, settings: Settings
) -> Iterator[Finding]:
    """Checks that the workers serve every stage, with this machine's store and package versions.

    `store_ids` is None if this machine cannot read the store.
    """
    yield _examine_stages(workers)
    hosts = {worker.host for worker in workers}
    if len(hosts) > 1 and not settings.tracking_uri:
        text = "Each machine logs to its own database. Set MLFLOW_TRACKING_URI on all."
        yield Finding("problem", "mlflow", text)
    ours = package_versions()
    versions_agree = True
    for worker in workers:
        if store_ids is not None and worker.store_id not in store_ids:
            text = f"{worker.worker} uses another store. Give it the same ROLLQ_STORE."
            yield Finding("problem", "workers", text)
        for name, version in worker.versions.items():
            if version != ours.get(name):
                versions_agree = False
                text = f"{worker.worker} has {name} {version}, and this machine {ours.get(name)}."
                yield Finding("warning", "versions", f"{text} Install the same on both.")
    if versions_agree:
        listed = ", ".join(f"{name} {version}" for name, version in ours.items())
        yield Finding("ok", "versions", listed)
    yield from _gpu_findings_of(workers)


def _gpu_findings_of(workers: Sequence[Advert]) -> Iterator[Finding]:
    """Yields what the workers found at their start, once for all that found the same."""
    finders: dict[Finding, list[str]] = {}
    for worker in workers:
        for finding in worker.gpu_findings:
            finders.setdefault(finding, []).append(worker.worker)
    for finding, names in finders.items():
        yield finding._replace(text=f"{', '.join(names)}: {finding.text}")


def _examine_stages(workers: Sequence[Advert]) -> Finding:
    served = {stage for worker in workers for stage in worker.stages}
    unserved = [stage for stage in STAGES if stage not in served]
    if not unserved:
        return Finding("ok", "workers", f"Every stage is served, by {len(workers)} in all.")
    command = f"rollq worker start --stages {','.join(unserved)}"
    text = f"No worker serves {', '.join(unserved)}. Run `{command}`."
    return Finding("problem", "workers", text)
