"""The jobs whose models a worker holds. One has the device, and the others wait in host memory."""

from collections.abc import Callable

import psutil

from rollq.pipeline.system.memory import release_memory
from rollq.workers.execution.job_work import JobWork, Ranks
from rollq.workers.plan.state import JobState, Unit
from rollq.workers.store.job_store import JobStore
from rollq.workers.store.store import Store

MAX_JOBS = 4


class LoadedJobs:
    def __init__(self, store: Store, runs_policy: bool = True, ranks: Ranks | None = None) -> None:
        self._store, self._runs_policy, self._ranks = store, runs_policy, ranks
        # The least recently used first.
        self._jobs: dict[str, JobWork] = {}

    @property
    def ids(self) -> list[str]:
        return list(self._jobs)

    def get(self, job_id: str) -> JobWork | None:
        return self._jobs.get(job_id)

    def use(self, state: JobState, unit: Unit, held_job: str | None) -> JobWork:
        if (work := self._jobs.get(state.id)) and work.job.train.steps != state.steps:
            self.free(lambda job_id: job_id == state.id)
        if state.id not in self._jobs:
            for job_id in self.ids:
                if job_id != held_job and self._is_crowded():
                    self._close(job_id)
            self._jobs[state.id] = JobWork(
                JobStore(self._store, state.id), state, self._runs_policy, self._ranks
            )
        work = self._jobs[state.id] = self._jobs.pop(state.id)
        for other in self._jobs.values():
            if other is not work and unit.stage != "reward":
                other.stages.leave_device()
        return work

    def free(self, should_free: Callable[[str], bool]) -> None:
        for job_id in filter(should_free, self.ids):
            self._close(job_id)

    def _close(self, job_id: str) -> None:
        self._jobs.pop(job_id).close()
        release_memory()

    def _is_crowded(self) -> bool:
        """Takes the next job to be as large as those that are here, with room to spare."""
        each = psutil.Process().memory_info().rss / len(self._jobs)
        return len(self._jobs) >= MAX_JOBS or psutil.virtual_memory().available < 2 * each
