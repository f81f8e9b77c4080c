"""Which job runs next. Pure functions of the jobs' states and the workers' adverts."""

from collections.abc import Sequence

from rollq.schemas.job import STAGES, Stage
from rollq.schemas.sections.section import EngineName
from rollq.workers.plan.adverts import Advert
from rollq.workers.plan.leases import is_free
from rollq.workers.plan.state import JobState


def rank(state: JobState) -> tuple[int, float]:
    """The lowest goes first."""
    return -state.priority, state.submitted_at


def unserved(state: JobState, workers: Sequence[Advert]) -> list[Stage]:
    return [stage for stage in STAGES if not any(w.serves(state, stage) for w in workers)]


def startable(jobs: Sequence[JobState], workers: Sequence[Advert], now: float) -> list[JobState]:
    """Those that want an updater, best first. One that could not run must not hold up the rest."""
    wanting = [job for job in jobs if job.is_active and is_free(job.holder, now)]
    return sorted((job for job in wanting if not unserved(job, workers)), key=rank)


def must_yield(
    worker: str, jobs: Sequence[JobState], workers: Sequence[Advert], now: float
) -> JobState | None:
    """The job of a higher priority for which this worker is to give up its own, if any."""
    held = [job for job in jobs if not is_free(job.holder, now) and not job.yielding]
    holders = {job.holder.worker for job in held if job.holder}
    spare = sum("update" in other.stages and other.worker not in holders for other in workers)
    # The best of the jobs that no updater is coming free for displaces the worst that runs.
    pairs = zip(startable(jobs, workers, now)[spare:], sorted(held, key=rank)[::-1], strict=False)
    for waiting, running in pairs:
        if running.holder and running.holder.worker == worker:
            return waiting if waiting.priority > running.priority else None
    return None


def default_engine_of(workers: Sequence[Advert]) -> EngineName:
    samplers = [worker for worker in workers if "generate" in worker.stages]
    return "vllm" if any(w.default_engine == "vllm" for w in samplers) else "transformers"
