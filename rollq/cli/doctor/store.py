"""Tests the store."""

import secrets
import shutil

from rollq.schemas.errors import RollqError
from rollq.schemas.findings import Finding
from rollq.workers.store.store import CannotDelete, Store

LOW_DISK_BYTES = 5 * 10**9


def try_store(store: Store) -> Finding:
    """Writes a file to the store, reads it back and deletes it, and looks at the free space."""
    path = f"probe-{secrets.token_hex(4)}"
    store.write(path, b"probe")
    try:
        is_same = store.read(path) == b"probe"
    finally:
        refusal = _try_deleting(store, path)
    if not is_same:
        raise RollqError("It gave back something other than was written.")
    if refusal:
        return Finding("problem", "store", f"Jobs run, but keep every version, as {refusal}")
    if store.local_folder:
        free = shutil.disk_usage(store.local_folder).free
        if free < LOW_DISK_BYTES:
            text = f"Only {free / 1e9:.1f} GB are free. Use `rollq prune` or `rollq rm`."
            return Finding("warning", "store", text)
    return Finding("ok", "store", "It can be written and read, and it deletes.")


def _try_deleting(store: Store, path: str) -> CannotDelete | None:
    try:
        store.delete(path)
    except CannotDelete as refusal:
        return refusal
    return None
