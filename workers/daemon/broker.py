"""Has Celery reach Redis as the ledger does, so that one URL means the same to both."""

from typing import Any

import redis
from kombu.transport import redis as kombu_redis

from rollq.workers.ledger.redis_primary import primary_pool

# Else a connection that a partition has cut is waited on for ever.
SOCKET_TIMEOUT_SECONDS = 10
# A worker that waits for a message leaves a silent server within about twice this time.
HEALTH_CHECK_SECONDS = 5


def broker_settings(redis_url: str) -> dict[str, Any]:
    """Returns the settings of Celery's connection to this Redis."""
    return {
        "broker_transport": f"{__name__}:Transport",
        # Placeholders. Unlike `broker_url`, they do not give way to a CELERY_BROKER_URL.
        "broker_read_url": "redis://",
        "broker_write_url": "redis://",
        "broker_connection_max_retries": None,
        "broker_channel_error_retry": True,
        "broker_transport_options": {
            "redis_url": redis_url,
            # Lost messages are dispatched again from the ledger, so Celery need not keep copies.
            "ack_emulation": False,
            "health_check_interval": HEALTH_CHECK_SECONDS,
        },
        "task_publish_retry": False,
    }


class Channel(kombu_redis.Channel):
    """Kombu's channel on rollq's connections. Its own would stay on a former primary."""

    keyprefix_fanout: str

    def _get_pool(self, asynchronous: bool = False) -> redis.ConnectionPool:
        pool = primary_pool(
            self.connection.client.transport_options["redis_url"],
            socket_timeout=SOCKET_TIMEOUT_SECONDS,
            health_check_interval=self.health_check_interval,
        )
        self.keyprefix_fanout = self.keyprefix_fanout.format(db=pool.connection_kwargs.get("db", 0))
        # Kombu derives a class from this one, which tells its event loop of a closed socket.
        self.connection_class = pool.connection_class
        parameters = self._connparams(asynchronous)  # type: ignore[no-untyped-call]
        pool.connection_class = parameters["connection_class"]
        return pool


class Transport(kombu_redis.Transport):
    """Kombu's transport for Redis, with the channel above."""

    Channel = Channel
    can_parse_url = True

    def as_uri(self, uri: str, include_password: bool = False, mask: str = "**") -> str:
        """Returns what Celery's log calls the broker."""
        return "Redis"
