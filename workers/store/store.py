"""Reads and writes files in a local folder or behind an fsspec URL."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, cast

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

from rollq.pipeline.system.parallel import in_parallel
from rollq.schemas.errors import InputError, RollqError, describe
from rollq.workers.faults import STORE_FULL, Outage, StoreRefuses, is_disk_full
from rollq.workers.store.scratch import scratch_folder

# Another process may add a file to a folder while it is being deleted.
DELETE_TRIES = 3


class CannotDelete(RollqError):
    """The store answers, but keeps what it was told to delete."""


class Store:
    """The files that all workers and clients share. Paths are relative to its root."""

    def __init__(self, url: str) -> None:
        try:
            # Other processes write here, so a remembered listing would be wrong.
            self._fs, self._root = fsspec.core.url_to_fs(url, use_listings_cache=False)
        except (ValueError, ImportError) as error:
            raise InputError(
                f"ROLLQ_STORE: {error}. Name a folder or an fsspec URL; s3:// needs rollq's extra "
                "`s3`."
            ) from None
        self._is_local = isinstance(self._fs, LocalFileSystem)

    @property
    def local_folder(self) -> Path | None:
        """The store's root if it is a folder on this machine, and else None."""
        return Path(self._root) if self._is_local else None

    def identity(self) -> str:
        """Returns the store's random name, and gives it one if it has none yet."""
        if not self.identities():
            self.write(f"identity/{secrets.token_hex(8)}", b"rollq")
        return self.identities()[0]

    def identities(self) -> list[str]:
        """Lists the store's names. It has several if processes gave it one at the same time."""
        return self.names_in("identity")

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        """Reads a file, or only the bytes from `start` up to `end`."""
        with self._reaching():
            return bytes(self._fs.cat_file(self._full(path), start=start, end=end))

    def open(self, path: str) -> BinaryIO:
        """Opens a file, of which only the bytes that are read are fetched."""
        with self._reaching():
            size = self._fs.size(self._full(path))
        # fsspec's own files would not tell an outage from other errors.
        return cast(BinaryIO, _RangeReader(self, path, size))

    def write(self, path: str, content: bytes) -> None:
        """Writes a file, of which a reader finds all or nothing."""
        if not self._is_local:
            with self._reaching(writes=True):
                self._fs.pipe_file(self._full(path), content)
            return
        target = Path(self._full(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            partial.write_bytes(content)
            _flush(partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def flush(self, folder: str) -> None:
        """Makes a folder outlast a power cut. An object store has done so already."""
        if self._is_local:
            local = Path(self._full(folder))
            for path in [*local.rglob("*"), local]:
                _flush(path)

    def names_in(self, folder: str) -> list[str]:
        """Lists what is in a folder, sorted and without hidden files. A missing one is empty."""
        try:
            with self._reaching():
                paths = self._fs.ls(self._full(folder), detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        names = {path.rstrip("/").rpartition("/")[2] for path in paths}
        return sorted(name for name in names if not name.startswith("."))

    def size(self, path: str) -> int:
        """Adds up the bytes of a file, or of every file in a folder. It walks the whole folder."""
        return sum(self._files(path).values())

    def sizes_in(self, folder: str) -> dict[str, int]:
        """Returns the bytes of each file in a folder that has no folders in it, by its name."""
        return {path.rpartition("/")[2]: size for path, size in self._files(folder).items()}

    def modified_at(self, path: str) -> float:
        """Returns when a file, or any in a folder, was last written, in seconds since 1970.

        That is 0 if there is no file.
        """

        def modified(file: str) -> float:
            with contextlib.suppress(FileNotFoundError), self._reaching():
                return float(self._fs.modified(file).timestamp())
            return 0.0

        return max(in_parallel(modified, self._files(path)), default=0.0)

    def delete(self, path: str) -> None:
        """Deletes a file or a whole folder if it exists, or raises `CannotDelete`."""
        for _ in range(DELETE_TRIES):
            cause = self._try_to_delete(path)
            if cause is None:
                return
        self.identities()  # Raises an `Outage` if the cause is that the store is away.
        raise CannotDelete(
            f"the store cannot delete {path}: {cause}. Allow deleting in ROLLQ_STORE, which on S3 "
            "takes s3:DeleteObject."
        )

    @contextlib.contextmanager
    def writing(self, folder: str) -> Iterator[Path]:
        """Yields a new folder on this disk, which is in the store once the block succeeds."""
        if self._is_local:
            local = Path(self._full(folder))
            with self._creating(folder):
                local.mkdir(parents=True)
                yield local
            return
        with scratch_folder() as scratch:
            yield scratch
            self.upload(scratch, folder)

    @contextlib.contextmanager
    def reading(self, folder: str, names: Iterable[str]) -> Iterator[Path]:
        """Yields the folder on this disk, with those of the named files that exist."""
        if self._is_local:
            yield Path(self._full(folder))
            return
        with scratch_folder() as scratch:
            self.download(folder, names, scratch)
            yield scratch

    def upload(self, source: Path, folder: str) -> None:
        """Copies a folder on this disk into the store.

        The source's files must never change afterwards, as the store may have links to them.
        """

        def put(file: Path) -> None:
            path = f"{folder}/{file.relative_to(source)}"
            if self._is_local:
                target = Path(self._full(path))
                target.parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(OSError):
                    os.link(file, target)
                    return
            self.put(file, path)

        with self._creating(folder):
            in_parallel(put, filter(Path.is_file, source.rglob("*")))

    def download(self, folder: str, names: Iterable[str], target: Path) -> None:
        """Copies the named files of a folder into `target`, and skips any that are missing."""

        def get(name: str) -> None:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                self.get(f"{folder}/{name}", target / name)

        in_parallel(get, names)

    def put(self, file: Path, path: str) -> None:
        """Copies a file on this disk into the store."""
        target = self._full(path)
        if self._is_local:
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
            return
        with self._reaching(writes=True):
            self._fs.put_file(str(file), target)

    def get(self, path: str, file: Path) -> None:
        """Copies a file of the store to this disk."""
        with self._reaching():
            self._fs.get_file(self._full(path), str(file))

    def _try_to_delete(self, path: str) -> str | None:
        """Deletes a file or a folder, and returns why if it is still there."""
        if self._is_local:
            # fsspec would stop at the first file that another process has just deleted.
            shutil.rmtree(self._full(path), ignore_errors=True)
        try:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                self._fs.rm(self._full(path), recursive=True)
        except Exception as error:
            return describe(error)
        # S3 refuses each file within an answer of success, and s3fs does not look there.
        return "it reports no error, but keeps the files" if self._files(path) else None

    def _files(self, path: str) -> dict[str, int]:
        """Returns the size of every file at or below a path, by its full name."""
        with self._reaching():
            found = self._fs.find(self._full(path), detail=True)
            # Asked for a single file, fsspec's own `find` gives no details.
            entries = {name: entry or self._fs.info(name) for name, entry in found.items()}
        return {name: entry["size"] for name, entry in entries.items() if entry["type"] == "file"}

    @contextlib.contextmanager
    def _creating(self, folder: str) -> Iterator[None]:
        """Deletes the half-written folder if the block raises, unless the store is away."""
        try:
            yield
        except Outage:
            raise
        except BaseException:
            with contextlib.suppress(RollqError, OSError):
                self.delete(folder)
            raise

    @contextlib.contextmanager
    def _reaching(self, *, writes: bool = False) -> Iterator[None]:
        """Turns what a remote store raises into an `Outage`, or into `StoreRefuses` for a write.

        Each kind of store has errors of its own for a server that does not answer.
        """
        try:
            yield
        except Exception as error:
            if self._is_local or isinstance(error, FileNotFoundError) or is_disk_full(error):
                raise
            if writes and (isinstance(error, PermissionError) or STORE_FULL.search(str(error))):
                raise StoreRefuses(
                    f"The store refuses a write: {describe(error)}. Make room, or allow it."
                ) from None
            raise Outage(
                f"the store cannot be used: {describe(error)}. Check ROLLQ_STORE, its server and "
                "the credentials."
            ) from None

    def _full(self, path: str) -> str:
        """Puts the store's root before a path."""
        return f"{self._root.rstrip('/')}/{path}"


class _RangeReader(AbstractBufferedFile):  # type: ignore[misc]
    """A file in the store, each read of which is one request."""

    def __init__(self, store: Store, path: str, size: int) -> None:
        super().__init__(fs=None, path=path, size=size, cache_type="none")
        self._store = store

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._store.read(self.path, start, end)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
