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
from rollq.workers.plan.records import Delta, Manifest, StepRecord
from rollq.workers.plan.state import JobState
from rollq.workers.store.deltas import apply_delta, write_delta
from rollq.workers.store.job_store import JobStore, folder_name
from rollq.workers.store.manifests import find_damage, manifest_of, size_of
from rollq.workers.store.node_cache import NodeCache


class Published(NamedTuple):
    """A version that was written to the store: as a delta, or else as a snapshot."""

    version: Manifest
    delta: Delta | None
    stored_bytes: int


class VersionStore(contextlib.ExitStack):
    """One job's versions, which it publishes and fetches through the machine's cache."""

    def __init__(self, job_store: JobStore, cache: Path) -> None:
        super().__init__()
        self._job_store = job_store
        self._cache = self.enter_context(NodeCache(cache, job_store.job_id))
        self._read_bytes = 0

    def version(self, state: JobState, step: int) -> Version:
        """Returns a step's version as the stages take it. It is fetched only if they open it."""
        if step == 0:
            return START
        return Version(step, state.records[step].fence, lambda: self.open(state, step))

    def take_read_bytes(self) -> int:
        """Returns how many bytes came from the store since the last call."""
        read_bytes = self._read_bytes
        self._read_bytes = 0
        return read_bytes

    @contextlib.contextmanager
    def open(self, state: JobState, step: int) -> Iterator[Path]:
        """Yields a folder on this disk with the version's own files, every checksum verified."""
        record = self._job_store.read_record(state, step)
        manifest = record.version
        if manifest is None:
            raise RuntimeError(f"version {step} is not published, and this worker does not hold it")
        if self._is_read_in_place(record):
            with self._job_store.open(manifest) as folder:
                self._read_bytes += size_of(folder)
                yield folder
            return
        with self._cache.entry(
            _entry_name(manifest.folder),
            is_whole=lambda folder: find_damage(manifest, folder) is None,
            fill=lambda folder: self._fetch(state, record, manifest, folder),
        ) as folder:
            self._evict_stale(state, step)
            yield folder

    def prefetch(self, state: JobState) -> None:
        """Fetches the latest published version into the cache, before a unit needs it."""
        record = state.records.get(state.published_step)
        if record is None:
            return
        # The state may be a moment old, and name a version that has just made room for the next.
        is_new = not self._cache.has_at_or_after(f"{record.step:06}")
        if is_new and not self._is_read_in_place(record):
            with self.open(state, record.step):
                pass

    def publish(self, state: JobState, fence: str, save: Save) -> Published:
        """Writes the version of the last finished step to the cache, and then to the store."""
        path = folder_name("versions", state.step, fence)
        name = _entry_name(path)
        with self._cache.entry(name, is_whole=lambda folder: False, fill=save) as folder:
            version = manifest_of(path, folder)
            published = self._publish_delta(state, version, folder)
            if published is None:
                self._job_store.upload(folder, path)
                published = Published(version, delta=None, stored_bytes=size_of(folder))
            self._evict_stale(state, state.step)
            return published

    def _publish_delta(self, state: JobState, version: Manifest, folder: Path) -> Published | None:
        """Stores the version in `folder` as a delta, or returns None if it must be a snapshot."""
        # The last is a snapshot, so that a finished job keeps nothing but it.
        if state.step in (1, state.last_step) or not state.runtime:
            return None
        bases = self._job_store.read_record(state, state.step - 1).version_folders
        if state.runtime.dtype != "bfloat16" or len(bases) >= state.checkpoint.snapshot_every:
            return None
        with (
            contextlib.suppress(Corrupt),
            self.open(state, state.step - 1) as previous,
            tempfile.TemporaryDirectory(dir=folder.parent) as scratch_name,
        ):
            scratch = Path(scratch_name)
            if write_delta(previous, folder, scratch):
                delta = Delta(manifest=manifest_of(version.folder, scratch), bases=bases)
                self._job_store.upload(scratch, version.folder)
                return Published(version, delta, size_of(scratch))
        return None

    def _fetch(self, state: JobState, record: StepRecord, manifest: Manifest, folder: Path) -> None:
        """Fills the folder with a version: from its snapshot, or from an earlier one and deltas."""
        if record.delta is None:
            self._job_store.download(manifest, folder)
            self._read_bytes += size_of(folder)
            return
        base_step = self._nearest_base(record.step, record.delta)
        with self.open(state, base_step) as base:
            in_parallel(lambda name: shutil.copyfile(base / name, folder / name), manifest.files)
        for step in range(base_step + 1, record.step + 1):
            stored = self._job_store.read_record(state, step).stored_version
            with self._job_store.open(stored) as delta:
                self._read_bytes += size_of(delta)
                apply_delta(delta, folder)
        self._job_store.verify(manifest, folder)

    def _nearest_base(self, step: int, delta: Delta) -> int:
        """Returns the step of the delta's latest base in the cache, or else of its snapshot."""
        snapshot_step = step - len(delta.bases)
        cached_steps = [
            base_step
            for base_step, folder in enumerate(delta.bases, start=snapshot_step)
            if self._cache.has(_entry_name(folder))
        ]
        return max(cached_steps, default=snapshot_step)

    def _is_read_in_place(self, record: StepRecord) -> bool:
        """Says whether the version needs no cache, being a snapshot in a store on this disk."""
        return self._job_store.is_local and record.delta is None

    def _evict_stale(self, state: JobState, step: int) -> None:
        """Drops the cached versions that are older than the job's staleness allows at that step."""
        oldest_needed = f"{step - state.staleness:06}"
        self._cache.evict(lambda name: name < oldest_needed)


def _entry_name(folder: str) -> str:
    """Names the cache's entry for a folder in the store. Such names sort by step."""
    return folder.rpartition("/")[2]
