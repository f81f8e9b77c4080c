"""Folders on this machine that last as long as a process uses them, even one that is killed.

A process that uses a folder has a shared lock on it, and a folder with no lock may be deleted.
"""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from rollq.workers.settings import cache_folder

LOCK_FILE = ".lock"


def own_part(cache: Path) -> Path:
    """Returns this user's folder in a cache, which may also hold what is not rollq's to delete."""
    return cache / f"rollq-versions-{os.getuid()}"


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yields an empty folder for large files, by default in ROLLQ_CACHE, and then deletes it.

    It first deletes what killed processes left in `parent`, which must hold only such folders.
    """
    parent = parent or _in_cache()
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    delete_unused(parent)
    folder = parent / f"scratch.{secrets.token_hex(8)}"  # No job's id has a dot.
    try:
        with using(folder):
            content = folder / "files"
            content.mkdir()
            yield content
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def overlaid(*folders: Path) -> Iterator[Path]:
    """Yields a folder of links to the files of some folders. Of two with one name, the later."""
    with scratch_folder() as links:
        _link(folders, links)
        yield links


def _link(folders: Sequence[Path], target: Path) -> None:
    for name in {entry.name for folder in folders for entry in folder.iterdir()}:
        entries = [folder / name for folder in folders if (folder / name).exists()]
        if len(entries) > 1 and entries[-1].is_dir():
            (target / name).mkdir()
            _link(entries, target / name)
        else:
            (target / name).symlink_to(entries[-1].absolute())


@contextlib.contextmanager
def using(folder: Path) -> Iterator[None]:
    """Makes sure that the folder exists, and keeps it from being deleted during the block."""
    while True:
        folder.mkdir(exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                lock = stack.enter_context((folder / LOCK_FILE).open("a+"))
                _share(lock)
                if not _is_lock_of(folder, lock):
                    continue
            except FileNotFoundError:
                continue  # It was being deleted.
            yield
            return


def unused_in(parent: Path) -> list[Path]:
    """Lists the folders in `parent` that no process uses."""
    unused = []
    for folder in sorted(parent.glob("*/")):
        with contextlib.suppress(OSError), _alone_in(folder):
            unused.append(folder)
    return unused


def delete_unused(parent: Path, should_go: Callable[[str], bool] = lambda name: True) -> None:
    """Deletes the folders in `parent` whose name `should_go` accepts, unless they are in use."""
    for folder in parent.glob("*/"):
        if should_go(folder.name):
            with contextlib.suppress(OSError):
                delete_if_unused(folder)


def delete_if_unused(folder: Path) -> None:
    """Deletes a folder, unless a process uses it or it is gone."""
    with contextlib.suppress(BlockingIOError, FileNotFoundError), _alone_in(folder):
        # Out of the way first, so that nobody starts to use half of it.
        moved = folder.rename(folder.with_name(f"-{secrets.token_hex(8)}"))
        shutil.rmtree(moved)


def _share(lock: IO[str]) -> None:
    """Takes a shared lock. Where there are no locks, as on some Lustre mounts, nothing deletes."""
    try:
        fcntl.flock(lock, fcntl.LOCK_SH)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK):
            raise


def _in_cache() -> Path:
    """Makes this user's folder in ROLLQ_CACHE. Its error names the setting, and keeps its kind."""
    folder = own_part(cache_folder())
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}, in ROLLQ_CACHE", str(folder)) from None
    return folder


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Keeps others from using the folder during the block, or raises BlockingIOError."""
    with (folder / LOCK_FILE).open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not _is_lock_of(folder, lock):
            raise BlockingIOError
        yield


def _is_lock_of(folder: Path, lock: IO[str]) -> bool:
    """Says whether the open file is still the folder's lock: the folder may have been replaced."""
    return os.path.samestat(os.fstat(lock.fileno()), (folder / LOCK_FILE).stat())
