"""Decides which job runs next. These are pure functions of jobs' states and workers' adverts."""

from collections.abc import Sequence

from rollq.schemas.job import STAGES, Stage
from rollq.schemas.sections.section import EngineName
from rollq.workers.plan.adverts import Advert
from rollq.workers.plan.leases import is_free
from rollq.workers.plan.state import JobState


def rank(state: JobState) -> tuple[int, float]:
    """Returns the key that sorts jobs best first: by priority, and then by age."""
    return -state.priority, state.submitted_at


def unserved(state: JobState, workers: Sequence[Advert]) -> list[Stage]:
    """Returns the stages of the job that none of the workers can run."""
    return [stage for stage in STAGES if not any(worker.serves(state, stage) for worker in workers)]


def startable(jobs: Sequence[JobState], workers: Sequence[Advert], now: float) -> list[JobState]:
    """Returns the jobs that want a holder, best first.

    A job that these workers could not run is left out, as it must not delay the rest.
    """
    wanting = [job for job in jobs if job.is_active and is_free(job.holder, now)]
    return sorted((job for job in wanting if not unserved(job, workers)), key=rank)


def must_yield(
    worker: str, jobs: Sequence[JobState], workers: Sequence[Advert], now: float
) -> JobState | None:
    """Returns the job of a higher priority for which this worker is to give up its own, if any."""
    held = [job for job in jobs if not is_free(job.holder, now) and not job.yielding]
    holders = {job.holder.worker for job in held if job.holder}
    spare = [other for other in workers if "update" in other.stages and other.worker not in holders]
    # The best of the jobs that no updater is coming free for displaces the worst that runs.
    left_waiting = startable(jobs, workers, now)[len(spare) :]
    best_first = sorted(held, key=rank)
    for waiting, running in zip(left_waiting, reversed(best_first), strict=False):
        if running.holder and running.holder.worker == worker:
            return waiting if waiting.priority > running.priority else None
    return None


def default_engine_of(workers: Sequence[Advert]) -> EngineName:
    """Returns the engine that `auto` means in this pool: vLLM, if any sampler prefers it."""
    preferred = {worker.default_engine for worker in workers if "generate" in worker.stages}
    return "vllm" if "vllm" in preferred else "transformers"
