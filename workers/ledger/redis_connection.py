"""A connection to Redis that tells an outage from a full server, and can wait out the first."""

import logging
import time
from collections.abc import Callable
from typing import Any

import redis

from rollq.schemas.errors import InputError, describe
from rollq.workers.faults import NoRoom, Outage

logger = logging.getLogger(__name__)

REDIS_FULL = "Redis is full. Raise its maxmemory, or remove what else it holds."


class RedisConnection:
    def __init__(self, url: str, keep_waiting: Callable[[], bool]) -> None:
        self._keep_waiting = keep_waiting
        try:
            self.client: Any = redis.Redis.from_url(url)
            self.client.ping()
        except (ValueError, TypeError, OSError, redis.RedisError) as error:
            # A worker may start while Redis is away, but a wrong URL or password is for ever.
            if not (_is_outage(error) and "certificate" not in str(error) and keep_waiting()):
                # Not the URL itself, and a ValueError may quote a part of its password.
                cause = (
                    "the URL is malformed." if isinstance(error, ValueError) else describe(error)
                )
                raise InputError(
                    f"ROLLQ_REDIS_URL: cannot use this Redis: {cause} Start it, or correct the "
                    "URL, such as redis://:PASSWORD@localhost:6379/0."
                ) from None

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        said = False
        while True:
            try:
                return function(*args, **kwargs)
            except redis.RedisError as error:
                if is_redis_full(error):
                    raise NoRoom(REDIS_FULL) from None
                if not _is_outage(error):
                    raise
                if not self._keep_waiting():
                    raise Outage(f"Redis does not answer: {error} Start it again.") from None
                if not said:
                    logger.warning("Redis does not answer, waiting for it: %s", error)
                said = True
                time.sleep(0.5)


def is_redis_full(error: BaseException) -> bool:
    return "used memory > 'maxmemory'" in str(error)


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, redis.AuthenticationError):
        return False
    # MISCONF: its own disk is full, and it takes no write until there is room.
    away = redis.ConnectionError | redis.TimeoutError | redis.ReadOnlyError
    return isinstance(error, away) or "MISCONF" in str(error)
