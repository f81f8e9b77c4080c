"""Limits how many programs run at once, over the threads and the forks of one process."""

import contextlib
import fcntl
import tempfile
import threading
import time
from collections.abc import Iterator

LOOK_EVERY_SECONDS = 0.005


class Slots:
    """A number of slots, each a lock on one byte of a file that forks inherit.

    Unlike a semaphore, such a lock is given back when its holder is killed.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        # A lock on a file belongs to the whole process, so its threads need these too.
        self._held_here: set[int] = set()
        self._first_in_line = threading.Lock()

    @contextlib.contextmanager
    def one(self) -> Iterator[None]:
        """Waits for a free slot, and holds it."""
        slot = self._take()
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, slot)
            self._held_here.remove(slot)

    def _take(self) -> int:
        # Only the first in line looks for a slot. The others sleep on the byte after the last.
        with self._first_in_line:
            fcntl.lockf(self._file, fcntl.LOCK_EX, 1, self._count)
            try:
                while True:
                    for slot in range(self._count):
                        if self._try_to_take(slot):
                            return slot
                    time.sleep(LOOK_EVERY_SECONDS)
            finally:
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, self._count)

    def _try_to_take(self, slot: int) -> bool:
        if slot in self._held_here:
            return False
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
        except (BlockingIOError, PermissionError):
            return False
        self._held_here.add(slot)
        return True
