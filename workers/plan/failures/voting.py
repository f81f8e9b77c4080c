"""Decides whether the workers' failures at a job are enough to blame the job.

No worker can tell by itself whether it or the job is broken. So its failure is only a vote. The
unit goes to the other able workers, and the failure is the job's once they have all failed too.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rollq.schemas.job import Stage
from rollq.workers.plan.state import JobState, Vote
from rollq.workers.plan.units import Unit

# The kind of vote of a worker that could not try the unit, for a cause known to be its own.
ABSTAINS = "abstains"
MAX_WORKERS_NAMED = 3
MIN_WITNESSES = 2


class Able(NamedTuple):
    """A worker that has what a stage of a job requires."""

    worker: str
    host: str = ""
    # An update worker that holds another job, and may not be free for days.
    is_busy: bool = False


def votes_in(state: JobState, stage: Stage) -> list[Vote]:
    """Returns the votes at this stage's units, and at any others that the same workers run."""
    served = state.served_as(stage)
    return [vote for vote in state.votes if state.served_as(vote.unit.stage) == served]


def cast(state: JobState, vote: Vote) -> None:
    """Keeps the vote as its worker's latest in that stage."""
    earlier = [v for v in votes_in(state, vote.unit.stage) if v.worker == vote.worker]
    state.votes = [*(v for v in state.votes if v not in earlier), vote]


def failures_in(state: JobState, stage: Stage) -> list[Vote]:
    """Returns the failures in this stage that nobody has been blamed for yet."""
    return [vote for vote in votes_in(state, stage) if vote.kind != ABSTAINS]


def failures_at(state: JobState, unit: Unit) -> list[Vote]:
    return [vote for vote in failures_in(state, unit.stage) if vote.unit == unit]


def untried(state: JobState, stage: Stage, able: Sequence[Able]) -> list[Able]:
    """Returns those of the able workers that have no vote in the stage."""
    voters = {vote.worker for vote in votes_in(state, stage)}
    return [other for other in able if other.worker not in voters]


def is_seconded(hosts: Sequence[str], able: Sequence[Able]) -> bool:
    """Returns whether workers on these hosts are two witnesses: on two machines, if there are."""
    is_one_machine = len({other.host for other in able}) == 1
    return len(hosts if is_one_machine else set(hosts)) >= MIN_WITNESSES


def is_agreed(state: JobState, unit: Unit, able: Sequence[Able]) -> bool:
    """Returns whether enough workers have failed for the failure to be the job's."""
    left = untried(state, unit.stage, able)
    if not left:
        return True
    # So that a large pool is not asked worker by worker. One machine may just have fallen ill.
    proven_hosts = {vote.host for vote in failures_at(state, unit) if vote.is_proven}
    if len(proven_hosts) >= max(state.unit.attempts, MIN_WITNESSES):
        return True
    hosts = [vote.host for vote in failures_in(state, unit.stage) if vote.is_in_job_code]
    return bool(hosts) and (is_seconded(hosts, able) or all(other.is_busy for other in left))


def ask_dissenters_again(state: JobState, stage: Stage, kind: str, able: Sequence[Able]) -> bool:
    """Drops the failures of another kind than this, and returns whether their workers are there.

    Such a worker may have been unlucky once, while this one is sick.
    """
    dissenting = [vote for vote in failures_in(state, stage) if vote.kind != kind]
    state.votes = [vote for vote in state.votes if vote not in dissenting]
    return bool({vote.worker for vote in dissenting} & {other.worker for other in able})


def naming_workers(votes: Iterable[Vote]) -> str:
    """Returns the words after a cause that say where it was met."""
    latest_first = [vote.worker for vote in votes][::-1]
    named = ", ".join(latest_first[:MAX_WORKERS_NAMED])
    unnamed = len(latest_first) - MAX_WORKERS_NAMED
    return f" (on {named} and {unnamed} more)" if unnamed > 0 else f" (on {named})"
