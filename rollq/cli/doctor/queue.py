"""Tests the set-up of Redis."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from rollq.schemas.findings import Finding

# The share of its `maxmemory` above which Redis counts as nearly full.
NEARLY_FULL = 0.9


def redis_problems(info: dict[str, Any], url: str) -> Iterator[Finding]:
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
