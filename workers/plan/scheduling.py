"""Decides which job and which unit run next. These are pure functions of listings and adverts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rollq.schemas.job import STAGES, Stage
from rollq.schemas.sections.section import EngineName
from rollq.workers.plan.adverts import Member
from rollq.workers.plan.listings import Listing
from rollq.workers.plan.state import JobState
from rollq.workers.plan.units import Lane, Unit


class Choice(NamedTuple):
    """Lanes of one job, of which a worker would take the first waiting unit."""

    job_id: str
    lanes: list[Lane]


def rank(job: Listing) -> tuple[int, float]:
    """Returns the key that sorts jobs best first: by priority, and then by age."""
    return -job.priority, job.submitted_at


def unserved(job: Listing | JobState, workers: Sequence[Member]) -> list[Stage]:
    """Returns the stages that a job needs a worker to serve, and none of these can."""
    needed = dict.fromkeys(map(job.served_as, STAGES))
    return [s for s in needed if not any(worker.serves(s, job.requires) for worker in workers)]


def startable(jobs: Sequence[Listing], workers: Sequence[Member]) -> list[Listing]:
    """Returns the jobs that want a holder, best first.

    A job that these workers could not run is left out, as it must not delay the rest.
    """
    wanting = [job for job in jobs if job.wants_holder]
    return sorted((job for job in wanting if not unserved(job, workers)), key=rank)


def must_yield(worker: str, jobs: Sequence[Listing], workers: Sequence[Member]) -> Listing | None:
    """Returns the job of a higher priority for which this worker is to give up its own, if any."""
    held = [job for job in jobs if job.holder and not job.wants_holder and not job.yielding]
    holders = {job.holder for job in held}
    updaters = [other for other in workers if "update" in other.stages]
    spare = [u for u in updaters if u.worker not in holders and "update" not in u.aside]
    # The best of the jobs that no updater is coming free for displaces the worst that runs.
    left_waiting = startable(jobs, workers)[len(spare) :]
    best_first = sorted(held, key=rank)
    for waiting, running in zip(left_waiting, reversed(best_first), strict=False):
        if running.holder == worker:
            return waiting if waiting.priority > running.priority else None
    return None


def choices(
    worker: Member, jobs: Sequence[Listing], may_run: Callable[[str, Stage], bool]
) -> list[Choice]:
    """Returns where the worker is to look for its next unit, best first.

    Units that have failed elsewhere come first, as their job waits to hear whose fault that was.
    Then jobs go by priority, and among equals the one whose last step ended longest ago leads.
    """
    second_tries = []
    first_tries = []
    for job in sorted(jobs, key=lambda job: (-job.priority, job.progressed_at)):
        open_lanes = _open_lanes(worker, job)
        lanes = [lane for lane in open_lanes if may_run(job.id, job.served_as(lane.stage))]
        failed_elsewhere = [
            Lane.of_unit(unit)
            for unit in awaiting_opinion(worker, job)
            if any(lane.has(unit) for lane in lanes)
        ]
        second_tries.append(Choice(job.id, failed_elsewhere))
        well_in = [lane for lane in lanes if job.served_as(lane.stage) not in worker.aside]
        first_tries.append(Choice(job.id, well_in))
    return [choice for choice in [*second_tries, *first_tries] if choice.lanes]


def awaiting_opinion(worker: Member, job: Listing) -> list[Unit]:
    """Returns the job's units that have failed elsewhere, in stages in which this worker has not.

    It tries them even if it stands aside, as it may have what only this job needs.
    """
    own_failures = {job.served_as(unit.stage) for unit, name in job.failed if name == worker.worker}
    return [unit for unit, _name in job.failed if job.served_as(unit.stage) not in own_failures]


def may_hold(worker: Member, job: Listing) -> bool:
    """Returns whether an update worker may take the job, as far as its health goes."""
    is_asked = any(job.served_as(unit.stage) == "update" for unit in awaiting_opinion(worker, job))
    return is_asked or "update" not in worker.aside


def default_engine_of(workers: Sequence[Member]) -> EngineName:
    """Returns the engine that `auto` means in this pool: vLLM, if any sampler prefers it."""
    preferred = {worker.default_engine for worker in workers if "generate" in worker.stages}
    return "vllm" if "vllm" in preferred else "transformers"


def _open_lanes(worker: Member, job: Listing) -> list[Lane]:
    is_holder = job.holder == worker.worker
    return [
        lane
        for lane, holder_only in job.openings
        if worker.serves(job.served_as(lane.stage), job.requires) and (is_holder or not holder_only)
    ]
