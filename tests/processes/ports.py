"""Hands out loopback ports that stay free until a test's own server takes them."""

import contextlib
import os
import socket
import tempfile
from pathlib import Path

from filelock import FileLock

# Below the range from which the system picks a port for whoever asks for any.
PORTS = range(12_000, 20_000)
LOCK_FOLDER = Path(tempfile.gettempdir(), f"rollq-test-ports-{os.getuid()}")
# Held until this process ends, so that no test, here or in another process, gets a port twice.
_locks = {}


def free_port():
    """Returns a port on which nothing listens, and which no other test is given."""
    for port in PORTS:
        if port in _locks:
            continue
        with contextlib.suppress(OSError):
            lock = FileLock(LOCK_FOLDER / str(port), timeout=0)
            lock.acquire()
            _locks[port] = lock
            socket.create_server(("127.0.0.1", port)).close()
            return port
    raise RuntimeError(f"no port is free in {PORTS}")
