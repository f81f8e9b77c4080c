"""A connection to Redis that tells an outage from a full server, and can wait out the first."""

import logging
from collections.abc import Callable
from typing import Any

import redis
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_fixed

from rollq.schemas.errors import InputError, describe
from rollq.workers.faults import NoRoom, Outage
from rollq.workers.ledger.redis_primary import WrongServer, is_demoted, is_refusal, primary_pool

logger = logging.getLogger(__name__)

REDIS_FULL = "Redis is full. Raise its maxmemory, or remove what else it holds."
GRANT = "Give its user the ACL rules `~* &* +@all -@dangerous +info`."
OUTAGE_WAIT_SECONDS = 0.5
# It takes no write until its own disk has room, or until it has `min-replicas-to-write`.
WRITES_STOPPED = ("MISCONF", "NOREPLICAS")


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
        self._has_answered = False
        # How many calls have found Redis away.
        self.outages = 0
        try:
            self.client: Any = redis.Redis.from_pool(primary_pool(url))
            self._attempt(self.client.ping)
        except (ValueError, TypeError, OSError, redis.RedisError) as error:
            # A worker may start while Redis is away.
            if not (_is_outage(error) and keep_waiting()):
                raise _unusable(error) from None

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls a function of the client. Raises NoRoom if Redis is full, and Outage if away."""
        try:
            return self._through_outage(self._attempt, function, *args, **kwargs)
        except redis.RedisError as error:
            if is_redis_full(error):
                raise NoRoom(REDIS_FULL) from None
            if _is_outage(error):
                raise Outage(f"Redis does not answer: {error} Start it again.") from None
            if isinstance(error, redis.exceptions.NoPermissionError):
                raise InputError(f"ROLLQ_REDIS_URL: Redis refuses: {error}. {GRANT}") from None
            raise

    def _attempt(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the function once. Raises InputError if the URL turns out to be wrong."""
        try:
            result = function(*args, **kwargs)
        except redis.RedisError as error:
            # A URL that has worked is right, and its server may be put right again.
            if isinstance(error, redis.ConnectionError) and is_refusal(error):
                if not self._has_answered:
                    raise _unusable(error) from None
            elif _is_outage(error):
                self.outages += 1
                # The idle connections lead to the same server, and each would fail in its turn.
                self.client.connection_pool.disconnect(inuse_connections=False)
            raise
        self._has_answered = True
        return result


def is_redis_full(error: BaseException) -> bool:
    return "used memory > 'maxmemory'" in str(error)


def _is_outage(error: BaseException) -> bool:
    """Returns whether the error is one of Redis that waiting may cure."""
    if not isinstance(error, redis.RedisError):
        return False
    if isinstance(error, redis.AuthenticationError) or is_redis_full(error):
        return False
    is_away = isinstance(error, redis.ConnectionError | redis.TimeoutError) or is_demoted(error)
    return is_away or any(code in str(error) for code in WRITES_STOPPED)


def _warn_once(attempt: RetryCallState) -> None:
    if attempt.attempt_number == 1 and attempt.outcome:
        logger.warning("Redis does not answer, waiting for it: %s", attempt.outcome.exception())


def _unusable(error: Exception) -> InputError:
    """Returns the error for a Redis that cannot be used. It shows neither URL nor password."""
    if isinstance(error, WrongServer):
        return InputError(f"ROLLQ_REDIS_URL: cannot use this Redis. {error}")
    return InputError(
        f"ROLLQ_REDIS_URL: cannot use this Redis: {describe(error)} Start it, or correct the "
        "URL, such as redis://:PASSWORD@localhost:6379/0."
    )
