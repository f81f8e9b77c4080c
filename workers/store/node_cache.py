"""A cache of folders that the processes of one machine share.

A process that uses a folder has a shared lock on it, and a folder with no lock may be deleted.
"""

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from filelock import FileLock

LOCK_FILE = ".lock"


class NodeCache(contextlib.ExitStack):
    """One job's part of the machine's cache.

    The last process to close it deletes it. If that process died, any job's cache does so later.
    """

    def __init__(self, root: Path, job_id: str) -> None:
        super().__init__()
        # A folder of our own, as all else in it is deleted.
        all_jobs = root / f"rollq-versions-{os.getuid()}"
        all_jobs.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = all_jobs / job_id
        self.callback(_delete_unused, all_jobs)
        self.enter_context(_using(self._folder))
        _delete_unused(all_jobs)

    def has(self, name: str) -> bool:
        return (self._folder / name).exists()

    def has_at_or_after(self, name: str) -> bool:
        """Says whether the name of any entry sorts at or after this one."""
        return any(entry.name >= name for entry in self._folder.iterdir())

    @contextlib.contextmanager
    def entry(
        self, name: str, is_whole: Callable[[Path], bool], fill: Callable[[Path], None]
    ) -> Iterator[Path]:
        """Yields an entry's folder, after filling it unless it is whole.

        Of several processes that ask at once, one fills it and the others wait.
        """
        entry = self._folder / name
        content = entry / "files"
        with _using(entry):
            if not is_whole(content):
                with FileLock(entry / "fill.lock"):
                    if not is_whole(content):
                        shutil.rmtree(content, ignore_errors=True)
                        content.mkdir()
                        fill(content)
            yield content

    def evict(self, should_go: Callable[[str], bool]) -> None:
        """Deletes the entries whose name `should_go` accepts, unless a process uses them."""
        _delete_unused(self._folder, should_go)


@contextlib.contextmanager
def _using(folder: Path) -> Iterator[None]:
    """Makes sure that the folder exists, and keeps it from being deleted during the block."""
    while True:
        folder.mkdir(exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                lock = stack.enter_context((folder / LOCK_FILE).open("a+"))
                fcntl.flock(lock, fcntl.LOCK_SH)
                if not _is_lock_of(folder, lock):
                    continue
            except FileNotFoundError:
                continue  # It was being deleted.
            yield
            return


def _delete_unused(parent: Path, should_go: Callable[[str], bool] = lambda name: True) -> None:
    """Deletes the folders in `parent` whose name `should_go` accepts, unless they are in use."""
    for folder in parent.glob("*/"):
        if not folder.is_dir() or not should_go(folder.name):
            continue
        with contextlib.suppress(OSError), (folder / LOCK_FILE).open("a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Raises if it is in use.
            if _is_lock_of(folder, lock):
                # Out of the way first, so that nobody starts to use half of it.
                moved = folder.rename(parent / f"-{secrets.token_hex(8)}")
                shutil.rmtree(moved)


def _is_lock_of(folder: Path, lock: IO[str]) -> bool:
    """Says whether the open file is still the folder's lock: the folder may have been replaced."""
    return os.path.samestat(os.fstat(lock.fileno()), (folder / LOCK_FILE).stat())
