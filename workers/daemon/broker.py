"""Tells Celery how to reach the Redis that the ledger is in."""

from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit


def broker_settings(redis_url: str) -> dict[str, Any]:
    """Returns the settings of Celery's connection to this Redis."""
    return {
        "broker_url": broker_url(redis_url),
        "broker_connection_max_retries": None,
        "broker_channel_error_retry": True,
        # Lost messages are dispatched again from the ledger, so Celery need not keep copies.
        "broker_transport_options": {
            "ack_emulation": False,
            # Else a connection that a partition has cut is waited on for ever.
            "socket_timeout": 10,
            "socket_connect_timeout": 5,
            "socket_keepalive": True,
        },
        "task_publish_retry": False,
    }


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
