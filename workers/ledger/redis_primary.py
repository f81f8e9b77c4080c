"""Connections that follow a Redis's primary through a failover, for the ledger and for Celery."""

import functools
import re
from typing import Any

import redis
from redis.sentinel import MasterNotFoundError, Sentinel, SentinelConnectionPool

from rollq.workers.ledger.redis_url import SENTINEL_EXAMPLE, parse_redis_url

# Celery's worker sends ZADD GT. The ledger alone would run on 5.0.
LOWEST_VERSION = (6, 2)
# What a former primary tells a blocked command, and what Redis 6 wraps in a script's error.
DEMOTED = re.compile(r"UNBLOCKED force unblock|-READONLY You can't write")


class WrongServer(redis.ConnectionError):
    """A server answers, but not as one that rollq can use. The message has the fix."""


def primary_pool(url: str, **defaults: Any) -> redis.ConnectionPool:
    """Returns a pool of connections to the primary. The URL's options override the `defaults`.

    A connection to a former primary closes itself and raises ConnectionError. The next one looks
    up the host's name again, or asks the Sentinels.
    """
    address = parse_redis_url(url)
    options = {**defaults, **address.options, "redis_connect_func": _greet}
    pool: redis.ConnectionPool
    if address.sentinels:
        sentinels = _Sentinels(address.sentinels, sentinel_kwargs=address.sentinel_options)
        pool = SentinelConnectionPool(address.primary_name, sentinels, **options)
    else:
        pool = redis.ConnectionPool(**options)
    pool.connection_class = _leaving_replicas(pool.connection_class)
    return pool


def is_demoted(error: redis.RedisError) -> bool:
    """Returns whether the error comes from a server that has become a replica."""
    is_replica = isinstance(error, redis.ReadOnlyError | redis.exceptions.MasterDownError)
    return is_replica or bool(DEMOTED.search(str(error)))


def is_refusal(error: Exception) -> bool:
    """Returns whether a server was reached, and the URL or that server has to change."""
    is_refused = isinstance(error, WrongServer | redis.AuthenticationError | redis.ResponseError)
    return is_refused or "CERTIFICATE_VERIFY_FAILED" in str(error)


@functools.cache
def _leaving_replicas(connection_class: Any) -> Any:
    """Returns a subclass of one of redis-py's connections, which does not stay on a replica."""

    class Connection(connection_class):  # type: ignore[misc]
        def read_response(self, *args: Any, **kwargs: Any) -> Any:
            try:
                return super().read_response(*args, **kwargs)
            except redis.ResponseError as error:
                if not is_demoted(error):
                    raise
                self.disconnect()
                raise redis.ConnectionError("The primary has become a replica.") from error

    return Connection


def _greet(connection: Any) -> None:
    """Logs in on a new connection, and raises unless the server is a primary that rollq can use."""
    try:
        connection.on_connect()
    except redis.ResponseError as error:
        _check_server(_from_hello(connection))  # Neither a Cluster nor a Sentinel has databases.
        raise WrongServer(f"It answers: {error}. Correct the URL.") from None
    _check_server(_from_hello(connection) or _from_info(connection))


def _check_server(server: dict[str, str]) -> None:
    if server.get("mode") == "cluster":
        raise WrongServer(
            "It is a Redis Cluster, and rollq needs all its keys on one server. Use a Redis with "
            "cluster mode off, which may have replicas and Sentinels."
        )
    if server.get("mode") == "sentinel":
        raise WrongServer(f"It is a Sentinel. Write the URL as {SENTINEL_EXAMPLE}.")
    version = server.get("version")
    if version and tuple(map(int, re.findall(r"\d+", version))) < LOWEST_VERSION:
        lowest = ".".join(map(str, LOWEST_VERSION))
        raise WrongServer(f"It is Redis {version}. Upgrade it to {lowest} or newer, or to Valkey.")
    if server.get("role") in ("replica", "slave"):
        # Not a WrongServer: in a failover, the address is about to move.
        raise redis.ConnectionError("The server at this address is a replica, not the primary.")


def _from_hello(connection: Any) -> dict[str, str]:
    """Returns the reply to HELLO, which any user may send. Redis 5 and `?protocol=2` have none."""
    hello = connection.handshake_metadata or {}
    return {key.decode(): text.decode() for key, text in hello.items() if isinstance(text, bytes)}


def _from_info(connection: Any) -> dict[str, str]:
    """Returns a server's version, mode and role, if it lets this user send INFO."""
    connection.send_command("INFO")
    try:
        reply = connection.read_response().decode(errors="replace")
    except redis.ResponseError:
        return {}
    return dict(re.findall(r"^(?:redis_|server_)?(version|mode|role):(\S+)", reply, re.MULTILINE))


class _Sentinels(Sentinel):
    """Sentinels that say why they name no primary, so that a wrong URL is not waited on."""

    def discover_master(self, service_name: str) -> tuple[str, int]:
        refusals: list[str] = []
        outages: list[str] = []
        is_known = False
        for sentinel in self.sentinels:
            where = "{host}:{port}".format_map(sentinel.get_connection_kwargs())
            try:
                primaries: Any = sentinel.sentinel_masters()
            except redis.RedisError as error:
                (refusals if is_refusal(error) else outages).append(f"{where}: {error}")
                continue
            primary = primaries.get(service_name)
            if not primary:
                refusals.append(f"{where} monitors only {sorted(primaries)}.")
            elif self.check_master_state(primary, service_name):  # type: ignore[no-untyped-call]
                # First next time, as one that is away may cost a time-out.
                self.sentinels = sorted(self.sentinels, key=lambda other: other is not sentinel)
                return primary["ip"], primary["port"]
            else:
                is_known = True
                outages.append(f"{where} says that it is down.")
        text = f"No Sentinel names a primary {service_name!r}. {' '.join(refusals + outages)}"
        if refusals and not is_known:
            raise WrongServer(f"{text} Correct the addresses, the name or `sentinel_password`.")
        raise MasterNotFoundError(text)
