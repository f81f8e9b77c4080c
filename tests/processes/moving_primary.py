"""A failover as a managed Redis does it: the address moves, and open connections stay behind."""

import contextlib
import tempfile
from pathlib import Path

import redis

from tests.processes.ports import free_port
from tests.processes.services import redis_server


class MovingPrimary:
    """`url` leads to the server of the client `old`, and after `fail_over` to that of `new`."""

    def __init__(self, link, old_url, new_url):
        self._link = link
        self.url = f"unix://{link}"
        self.old = redis.from_url(old_url)
        self.new = redis.from_url(new_url)
        self._lead_to(self.old)

    def fail_over(self):
        self._lead_to(self.new)
        self.demote()

    def demote(self):
        """Makes the old server a replica, of a primary that is not there."""
        self.old.replicaof("127.0.0.1", free_port())

    def _lead_to(self, client):
        fresh = self._link.with_suffix(".new")
        fresh.symlink_to(client.get_connection_kwargs()["path"])
        fresh.replace(self._link)


@contextlib.contextmanager
def moving_primary():
    with tempfile.TemporaryDirectory() as folder, redis_server() as old, redis_server() as new:
        yield MovingPrimary(Path(folder, "primary.sock"), old, new)
