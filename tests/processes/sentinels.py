"""A primary, a replica and three Sentinels on loopback, which fail over when they are told to."""

import contextlib
import tempfile
from pathlib import Path

import redis

from rollq.local.stack import find_redis_server
from tests.processes.ports import free_port
from tests.processes.services import running, wait_until

HOST = "127.0.0.1"
NAME = "rollq"
PASSWORD = "primary-only-for-tests"
SENTINEL_PASSWORD = "sentinel-only-for-tests"
# So long that a busy machine sets off no failover, and a replica that is cut off stays eligible.
DOWN_AFTER_MILLISECONDS = 120_000


class ReplicatedRedis(contextlib.ExitStack):
    """Give `url` to a `Pool`. `primary` and `replica` are clients of whichever has that role now.

    For a failover that loses the latest writes, call `stop_replicating`, and later `fail_over`.
    For an outage with no failover, call `kill` and later `start_again`, both with `primary`.
    """

    def __init__(self, program=None):
        super().__init__()
        self._program = program or find_redis_server()
        # By port.
        self._processes = {}
        self._commands = {}
        self._is_replicating = True
        self.primary = self._start_server(free_port())
        self._start_replica(free_port())
        self.sentinels = [self._start_sentinel() for _ in range(3)]
        hosts = ",".join(f"{HOST}:{port_of(sentinel)}" for sentinel in self.sentinels)
        query = f"sentinel_password={SENTINEL_PASSWORD}"
        self.url = f"redis+sentinel://:{PASSWORD}@{hosts}/{NAME}?{query}"

    def stop_replicating(self):
        """Cuts the replica off. The next failover loses all that is written from now on."""
        self._let_replica_catch_up()
        self.replica.config_set("masterauth", "wrong")
        self.primary.client_kill_filter(_type="replica")
        self._is_replicating = False

    def fail_over(self):
        """Kills the primary, has a Sentinel promote the replica, and starts a new replica."""
        if self._is_replicating:
            self.primary.client_pause(DOWN_AFTER_MILLISECONDS, all=False)
            self._let_replica_catch_up()
        old_port = port_of(self.primary)
        self.kill(self.primary)
        self.primary = self.replica
        wait_until(self._begin_failover)

        def is_named_by(sentinel):
            return sentinel.sentinel_master(NAME)["port"] == port_of(self.primary)

        wait_until(lambda: is_named_by(self.sentinels[0]))
        self._start_replica(old_port)
        self._is_replicating = True

    def kill(self, client):
        """Kills the server or Sentinel of this client."""
        process = self._processes[port_of(client)]
        process.kill()
        process.wait()

    def start_again(self, client):
        """Starts a server that was killed, from its own files."""
        self._run(client)
        if self._is_replicating:
            self._wait_for_link()

    def _begin_failover(self):
        # It is refused until the Sentinel has heard from the replica.
        with contextlib.suppress(redis.ResponseError):
            return self.sentinels[0].sentinel_failover(NAME)
        return False

    def _let_replica_catch_up(self):
        written = self.primary.info("replication")["master_repl_offset"]
        wait_until(lambda: self.replica.info("replication")["slave_repl_offset"] >= written)

    def _start_replica(self, port):
        self.replica = self._start_server(port, f"replicaof {HOST} {port_of(self.primary)}")
        self._wait_for_link()

    def _wait_for_link(self):
        def is_linked():
            # It answers LOADING while it reads the primary's data.
            with contextlib.suppress(redis.ConnectionError):
                is_up = self.replica.info("replication")["master_link_status"] == "up"
                return is_up and self.primary.info("replication")["connected_slaves"]
            return False

        wait_until(is_linked)

    def _start_server(self, port, *lines):
        settings = ['save ""', "appendonly yes", "repl-diskless-sync-delay 0"]
        return self._start(port, PASSWORD, [*settings, f"masterauth {PASSWORD}", *lines])

    def _start_sentinel(self):
        lines = [
            f"sentinel monitor {NAME} {HOST} {port_of(self.primary)} 2",
            f"sentinel auth-pass {NAME} {PASSWORD}",
            f"sentinel down-after-milliseconds {NAME} {DOWN_AFTER_MILLISECONDS}",
        ]
        return self._start(free_port(), SENTINEL_PASSWORD, lines, "--sentinel")

    def _start(self, port, password, lines, *arguments):
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        common = [f"bind {HOST}", f"port {port}", f"requirepass {password}", "logfile log"]
        (folder / "conf").write_text("\n".join([*common, *lines, ""]))
        self._commands[port] = folder, [self._program, folder / "conf", *arguments]
        client = redis.from_url(f"redis://:{password}@{HOST}:{port}", socket_timeout=60)
        self._run(client)
        return client

    def _run(self, client):
        folder, command = self._commands[port_of(client)]
        process = self.enter_context(running(command, cwd=folder))
        self._processes[port_of(client)] = process

        def answers():
            assert process.poll() is None, (folder / "log").read_text()
            with contextlib.suppress(redis.ConnectionError):
                return client.ping()
            return False

        wait_until(answers)


def port_of(client):
    return client.get_connection_kwargs()["port"]
