"""Tests the set-up of Redis."""

from collections.abc import Iterator
from typing import Any

import redis

from rollq.schemas.findings import Finding
from rollq.workers.ledger.redis_connection import RedisConnection
from rollq.workers.ledger.redis_url import RedisAddress, parse_redis_url

# The share of its `maxmemory` above which Redis counts as nearly full.
NEARLY_FULL = 0.9


def examine_redis(url: str) -> list[Finding]:
    """Returns what is wrong with a Redis, or that nothing is. Raises if it cannot be used."""
    connection = RedisConnection(url, keep_waiting=lambda: False)
    client = connection.client
    # The ledger needs scripts, and Celery's workers need channels. An ACL may withhold either.
    connection.call(client.eval, "return 1", 1, "rollq:nothing")
    connection.call(client.publish, "rollq:nothing", "")
    address = parse_redis_url(url)
    info = connection.call(_info_if_allowed, client)
    if info is None:
        text = (
            "It does not answer INFO for this user, so its settings are unchecked. Allow `+info`, "
            "or see for yourself that it has `maxmemory-policy noeviction` and `appendonly yes`."
        )
        findings = [Finding("warning", "redis", text)]
    else:
        findings = list(_settings_problems(info, address))
    if "path" not in address.options and "password" not in address.options:
        text = "It has no password, and whoever can write to it can run code on the workers."
        findings.append(Finding("warning", "redis", f"{text} Set `requirepass`."))
    return findings or [Finding("ok", "redis", "It evicts nothing, and keeps its writes.")]


def _info_if_allowed(client: Any) -> dict[str, Any] | None:
    try:
        return dict(client.info())
    except redis.ResponseError:
        return None


def _settings_problems(info: dict[str, Any], address: RedisAddress) -> Iterator[Finding]:
    """Yields what is wrong with a Redis, going by its reply to INFO."""
    policy = info.get("maxmemory_policy")
    if policy != "noeviction":
        text = f"With the policy {policy} it may drop a job. Set `maxmemory-policy noeviction`."
        yield Finding("problem", "redis", text)
    has_replica = info.get("connected_slaves", 0) > 0
    if not info.get("aof_enabled"):
        if has_replica:
            text = (
                "Only its replica keeps its writes. If it restarts before a failover, it empties "
                "the replica too. Set `appendonly yes`, unless your provider rules that out."
            )
            yield Finding("warning", "redis", text)
        else:
            text = "A restart would lose the queue. Set `appendonly yes`."
            yield Finding("problem", "redis", text)
    if address.sentinels and not has_replica:
        yield Finding("warning", "redis", "The Sentinels have no replica to promote. Start one.")
    if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
        yield Finding("problem", "redis", "It cannot write to its disk. Free space there.")
    memory_limit = info.get("maxmemory", 0)  # 0 is no limit.
    if memory_limit > 0 and info.get("used_memory", 0) > NEARLY_FULL * memory_limit:
        yield Finding("problem", "redis", "It is nearly full. Raise `maxmemory`.")
