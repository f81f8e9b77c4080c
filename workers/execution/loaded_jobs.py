"""The jobs whose models a worker has loaded."""

from collections.abc import Callable

import psutil

from rollq.pipeline.system.cgroups import host_memory
from rollq.pipeline.system.memory import release_memory, release_pinned_memory
from rollq.workers.execution.loaded_job import LoadedJob, Ranks
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Unit
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store

MAX_JOBS = 4


class LoadedJobs:
    """A worker's loaded jobs. One has the device, and the others wait in host memory."""

    def __init__(
        self, store: Store, *, runs_policy: bool = True, ranks: Ranks | None = None
    ) -> None:
        self._store = store
        self._runs_policy = runs_policy
        self._ranks = ranks
        # The least recently used first.
        self._jobs: dict[str, LoadedJob] = {}

    @property
    def ids(self) -> list[str]:
        return list(self._jobs)

    def get(self, job_id: str) -> LoadedJob | None:
        return self._jobs.get(job_id)

    def use(self, state: JobState, unit: Unit, held_job: str | None) -> LoadedJob:
        """Loads the job if need be, and clears the device for its unit."""
        loaded = self._jobs.get(state.id)
        if loaded and loaded.job.train.steps != state.steps:
            self._close(state.id)  # It has been extended since it was loaded.
        if state.id not in self._jobs:
            self._make_room(held_job)
            job_store = JobStore(self._store, state.id)
            self._jobs[state.id] = LoadedJob(
                job_store, state, runs_policy=self._runs_policy, ranks=self._ranks
            )
        # It moves to the end, as the most recently used.
        job = self._jobs.pop(state.id)
        self._jobs[state.id] = job
        if unit.stage != "reward":
            for other in self._jobs.values():
                if other is not job:
                    other.leave_device()
        return job

    def free(self, should_free: Callable[[str], bool]) -> None:
        """Unloads each job for whose id `should_free` is true."""
        for job_id in filter(should_free, self.ids):
            self._close(job_id)

    def _make_room(self, held_job: str | None) -> None:
        """Unloads the least recently used jobs until one more fits, but never the held one."""
        for job_id in self.ids:
            if job_id != held_job and self._is_crowded():
                self._close(job_id)

    def _close(self, job_id: str) -> None:
        self._jobs.pop(job_id).close()
        release_memory()
        release_pinned_memory()

    def _is_crowded(self) -> bool:
        """Returns whether another job as large as the loaded ones would leave little to spare."""
        bytes_each = psutil.Process().memory_info().rss / len(self._jobs)
        return len(self._jobs) >= MAX_JOBS or host_memory().available < 2 * bytes_each
