"""Reads ROLLQ_REDIS_URL: redis-py's forms, and one that names Sentinels."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

from redis.connection import parse_url

from rollq.schemas.errors import InputError

SENTINEL_SCHEMES = ("redis+sentinel://", "rediss+sentinel://")
SENTINEL_PORT = 26379
SENTINEL_EXAMPLE = "redis+sentinel://:PASSWORD@one:26379,two:26379,three:26379/NAME"
# What the query may set, besides `ssl_...`. Others, such as decode_responses, would break rollq.
OPTIONS = (
    "db",
    "username",
    "password",
    "client_name",
    "health_check_interval",
    "max_connections",
    "protocol",
    "retry_on_timeout",
    "socket_connect_timeout",
    "socket_keepalive",
    "socket_timeout",
)
FROM_THE_ADDRESS = ("host", "port", "path", "connection_class")


@dataclass(frozen=True, repr=False)
class RedisAddress:
    """Where a Redis is. Each `options` holds keyword arguments for redis-py's connections."""

    options: dict[str, Any]
    # With Sentinel: the hosts and ports to ask, and the name by which they know the primary.
    sentinels: list[tuple[str, int]] = field(default_factory=list)
    primary_name: str = ""
    sentinel_options: dict[str, Any] = field(default_factory=dict)


def parse_redis_url(url: str) -> RedisAddress:
    """Returns what a URL says, or raises an error that shows neither URL nor password."""
    try:
        if url.lower().startswith(SENTINEL_SCHEMES):
            address = _parse_sentinel_url(url)
        else:
            address = _parse_plain_url(url)
    except ValueError:
        # Its message may quote a part of the password.
        raise InputError(
            "ROLLQ_REDIS_URL: the URL is malformed. Write it as redis://:PASSWORD@localhost:6379/0 "
            f"or {SENTINEL_EXAMPLE}, with any punctuation in the password percent-encoded."
        ) from None
    for name in address.options:
        if name not in (*OPTIONS, *FROM_THE_ADDRESS) and not name.startswith("ssl"):
            raise InputError(
                f"ROLLQ_REDIS_URL: rollq does not take the option {name!r}. Remove it. It takes "
                f"{', '.join(OPTIONS)} and, with TLS, redis-py's ssl_ options."
            )
    return address


def _parse_plain_url(url: str) -> RedisAddress:
    options = parse_url(url)
    if "path" not in options:
        # redis-py would take a misspelt database for 0.
        options.setdefault("db", int(urlsplit(url).path.strip("/") or 0))
    return RedisAddress(options)


def _parse_sentinel_url(url: str) -> RedisAddress:
    # Split by hand, as urlsplit takes only one IPv6 address.
    scheme, _, rest = url.partition("://")
    location, _, query = rest.partition("?")
    authority, _, path = location.partition("/")
    login, _, hosts = authority.rpartition("@")
    sentinels = [_host_and_port(host) for host in hosts.split(",")]
    name, _, database = path.partition("/")
    if not name:
        raise InputError(
            "ROLLQ_REDIS_URL: after the Sentinels' addresses, give the name that the primary has "
            f"in their `sentinel monitor` line, as in {SENTINEL_EXAMPLE}."
        )
    options = parse_url(f"redis://{login}@/{int(database or 0)}?{query}")
    if scheme.lower() == "rediss+sentinel":
        options["ssl"] = True
    sentinel_options = {
        "username": options.pop("sentinel_username", None),
        "password": options.pop("sentinel_password", options.get("password")),
        **{key: value for key, value in options.items() if key.startswith(("socket_", "ssl"))},
    }
    return RedisAddress(options, sentinels, unquote(name), sentinel_options)


def _host_and_port(text: str) -> tuple[str, int]:
    parts = urlsplit(f"//{text}")
    if not parts.hostname:
        raise ValueError("a Sentinel has no host")
    return parts.hostname, parts.port or SENTINEL_PORT
