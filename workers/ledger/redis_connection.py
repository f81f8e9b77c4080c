"""A connection to Redis that tells an outage from a full server, and can wait out the first."""

import logging
from collections.abc import Callable
from typing import Any

import redis
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_fixed

from rollq.schemas.errors import InputError, describe
from rollq.workers.faults import NoRoom, Outage

logger = logging.getLogger(__name__)

REDIS_FULL = "Redis is full. Raise its maxmemory, or remove what else it holds."
OUTAGE_WAIT_SECONDS = 0.5


class RedisConnection:
    """A Redis client whose calls wait through an outage, for as long as `keep_waiting` says."""

    def __init__(self, url: str, keep_waiting: Callable[[], bool]) -> None:
        self._through_outage = Retrying(
            retry=retry_if_exception(_is_outage),
            wait=wait_fixed(OUTAGE_WAIT_SECONDS),
            stop=lambda attempt: not keep_waiting(),
            before_sleep=_warn_once,
            reraise=True,
        )
        try:
            self.client: Any = redis.Redis.from_url(url)
            self.client.ping()
        except (ValueError, TypeError, OSError, redis.RedisError) as error:
            # A worker may start while Redis is away, but a wrong URL or password is for ever.
            is_only_away = _is_outage(error) and "CERTIFICATE_VERIFY_FAILED" not in str(error)
            if not (is_only_away and keep_waiting()):
                raise _unusable(error) from None

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls a function of the client. Raises NoRoom if Redis is full, and Outage if away."""
        try:
            return self._through_outage(function, *args, **kwargs)
        except redis.RedisError as error:
            if is_redis_full(error):
                raise NoRoom(REDIS_FULL) from None
            if _is_outage(error):
                raise Outage(f"Redis does not answer: {error} Start it again.") from None
            raise


def is_redis_full(error: BaseException) -> bool:
    return "used memory > 'maxmemory'" in str(error)


def _is_outage(error: BaseException) -> bool:
    """Returns whether the error is one of Redis that waiting may cure."""
    if not isinstance(error, redis.RedisError):
        return False
    if isinstance(error, redis.AuthenticationError) or is_redis_full(error):
        return False
    is_away = isinstance(error, redis.ConnectionError | redis.TimeoutError | redis.ReadOnlyError)
    # MISCONF: its own disk is full, and it takes no write until there is room.
    return is_away or "MISCONF" in str(error)


def _warn_once(attempt: RetryCallState) -> None:
    if attempt.attempt_number == 1 and attempt.outcome:
        logger.warning("Redis does not answer, waiting for it: %s", attempt.outcome.exception())


def _unusable(error: Exception) -> InputError:
    """Returns the error for a Redis that cannot be used. It shows neither URL nor password."""
    # A ValueError may quote a part of the password.
    cause = "the URL is malformed." if isinstance(error, ValueError) else describe(error)
    return InputError(
        f"ROLLQ_REDIS_URL: cannot use this Redis: {cause} Start it, or correct the "
        "URL, such as redis://:PASSWORD@localhost:6379/0."
    )
