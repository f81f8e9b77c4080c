"""Moves a job's versions between the store and this machine, as snapshots or as deltas."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rollq.pipeline.system.parallel import in_parallel
from rollq.pipeline.versions import START, Save, Version
from rollq.workers.faults import Corrupt
from rollq.workers.plan.state import Delta, JobState, Manifest, StepRecord
from rollq.workers.store.deltas import apply_delta, write_delta
from rollq.workers.store.job_store import JobStore, folder_name
from rollq.workers.store.manifests import find_damage, manifest_of, size_of
from rollq.workers.store.node_cache import NodeCache


class Published(NamedTuple):
    version: Manifest
    delta: Delta | None
    stored_bytes: int


class VersionStore(contextlib.ExitStack):
    def __init__(self, job_store: JobStore, cache: Path) -> None:
        super().__init__()
        self._job_store, self._cache = (
            job_store,
            self.enter_context(NodeCache(cache, job_store.job_id)),
        )
        self._read_bytes = 0

    def version(self, state: JobState, step: int) -> Version:
        if step == 0:
            return START
        return Version(step, state.records[step].fence, lambda: self.open(state, step))

    def take_read_bytes(self) -> int:
        """What came from the store since this was last asked."""
        read, self._read_bytes = self._read_bytes, 0
        return read

    @contextlib.contextmanager
    def open(self, state: JobState, step: int) -> Iterator[Path]:
        """The version's own files on this disk, with every checksum verified."""
        record = self._job_store.read_record(state, step)
        if (manifest := record.version) is None:
            raise RuntimeError(f"version {step} is not published, and this worker does not hold it")
        if self._is_read_in_place(record):
            with self._job_store.open(manifest) as folder:
                self._read_bytes += size_of(folder)
                yield folder
            return
        with self._cache.entry(
            _name(manifest.folder),
            lambda folder: not find_damage(manifest, folder),
            lambda folder: self._fetch(state, record, manifest, folder),
        ) as folder:
            self._evict(state, step)
            yield folder

    def prefetch(self, state: JobState) -> None:
        record = state.records.get(state.published_step)
        # The state may be a moment old, and name a version that has just made room for the next.
        is_new = record and not self._cache.has_from(f"{record.step:06}")
        if record and is_new and not self._is_read_in_place(record):
            with self.open(state, record.step):
                pass

    def publish(self, state: JobState, fence: str, save: Save) -> Published:
        """Writes the version of the last finished step."""
        path = folder_name("versions", state.step, fence)
        with self._cache.entry(_name(path), lambda folder: False, save) as folder:
            version = manifest_of(path, folder)
            published = self._publish_delta(state, version, folder)
            if published is None:
                self._job_store.upload(folder, path)
            self._evict(state, state.step)
            return published or Published(version, None, size_of(folder))

    def _publish_delta(self, state: JobState, version: Manifest, folder: Path) -> Published | None:
        # The last is whole, so that a finished job keeps nothing but it.
        if state.step in (1, state.last_step) or not state.runtime:
            return None
        bases = self._job_store.read_record(state, state.step - 1).version_folders
        if state.runtime.dtype != "bfloat16" or len(bases) >= state.checkpoint.snapshot_every:
            return None
        with (
            contextlib.suppress(Corrupt),
            self.open(state, state.step - 1) as before,
            tempfile.TemporaryDirectory(dir=folder.parent) as name,
        ):
            if write_delta(before, folder, scratch := Path(name)):
                delta = Delta(manifest=manifest_of(version.folder, scratch), bases=bases)
                self._job_store.upload(scratch, version.folder)
                return Published(version, delta, size_of(scratch))
        return None

    def _fetch(self, state: JobState, record: StepRecord, manifest: Manifest, folder: Path) -> None:
        if record.delta is None:
            self._job_store.download(manifest, folder)
            self._read_bytes += size_of(folder)
            return
        bases = record.delta.bases
        # From the latest version that is here, or else from the snapshot.
        place = max([0, *(n for n, base in enumerate(bases) if self._cache.has(_name(base)))])
        start = record.step - len(bases) + place
        with self.open(state, start) as base:
            in_parallel(lambda name: shutil.copyfile(base / name, folder / name), manifest.files)
        for step in range(start + 1, record.step + 1):
            with self._job_store.open(
                self._job_store.read_record(state, step).stored_version
            ) as delta:
                self._read_bytes += size_of(delta)
                apply_delta(delta, folder)
        self._job_store.verify(manifest, folder)

    def _is_read_in_place(self, record: StepRecord) -> bool:
        return self._job_store.is_local and record.delta is None

    def _evict(self, state: JobState, step: int) -> None:
        self._cache.evict(lambda name: name < f"{step - state.staleness:06}")


def _name(folder: str) -> str:
    return folder.rpartition("/")[2]
