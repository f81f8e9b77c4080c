"""Tests the store."""

import contextlib
import secrets
import shutil

from rollq.schemas.errors import RollqError
from rollq.schemas.findings import Finding
from rollq.workers.store.store import Store

LOW_DISK_BYTES = 5 * 10**9


def try_store(store: Store) -> Finding:
    """Writes a file to the store and reads it back, and looks at the free space."""
    path = f"probe-{secrets.token_hex(4)}"
    store.write(path, b"probe")
    try:
        if store.read(path) != b"probe":
            raise RollqError("It gave back something other than was written.")
    finally:
        with contextlib.suppress(RollqError):
            store.delete(path)
    if store.local_folder:
        free = shutil.disk_usage(store.local_folder).free
        if free < LOW_DISK_BYTES:
            text = f"Only {free / 1e9:.1f} GB are free. Use `rollq rm`."
            return Finding("warning", "store", text)
    return Finding("ok", "store", "It can be written and read.")
