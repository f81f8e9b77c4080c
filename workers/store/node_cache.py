"""Folders that the processes of one machine share. Whatever none of them uses may be deleted."""

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

IN_USE = ".lock"


class NodeCache(contextlib.ExitStack):
    """One job's part of it, which goes when the last process closes it, or after it died."""

    def __init__(self, root: Path, job_id: str) -> None:
        super().__init__()
        # A folder of our own, as all else in it is deleted.
        root /= f"rollq-versions-{os.getuid()}"
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = root / job_id
        self.callback(_delete_unused, root, lambda name: True)
        self.enter_context(_using(self._folder))
        _delete_unused(root, lambda name: True)

    def has(self, name: str) -> bool:
        return (self._folder / name).exists()

    def has_from(self, name: str) -> bool:
        """Whether any entry sorts at or after this."""
        return any(entry.name >= name for entry in self._folder.iterdir())

    @contextlib.contextmanager
    def entry(
        self, name: str, is_whole: Callable[[Path], bool], fill: Callable[[Path], None]
    ) -> Iterator[Path]:
        """Of several processes that ask at once, one fills it."""
        with _using(self._folder / name):
            if not is_whole(files := self._folder / name / "files"):
                with FileLock(files.with_name("fill.lock")):
                    if not is_whole(files):
                        shutil.rmtree(files, ignore_errors=True)
                        files.mkdir()
                        fill(files)
            yield files

    def evict(self, should_go: Callable[[str], bool]) -> None:
        _delete_unused(self._folder, should_go)


@contextlib.contextmanager
def _using(folder: Path) -> Iterator[None]:
    while True:
        folder.mkdir(exist_ok=True)
        with contextlib.ExitStack() as held:
            try:
                lock = held.enter_context((folder / IN_USE).open("a+"))
                fcntl.flock(lock, fcntl.LOCK_SH)
                if not os.path.samestat(os.fstat(lock.fileno()), (folder / IN_USE).stat()):
                    continue
            except FileNotFoundError:
                continue  # It was being deleted.
            yield
            return


def _delete_unused(parent: Path, should_go: Callable[[str], bool]) -> None:
    for folder in parent.glob("*/"):
        if folder.is_dir() and should_go(folder.name):
            with contextlib.suppress(OSError), (folder / IN_USE).open("a+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(lock.fileno()), (folder / IN_USE).stat()):
                    # Out of the way first, so that nobody starts to use half of it.
                    shutil.rmtree(folder.rename(parent / f"-{secrets.token_hex(8)}"))
