"""The transitions that end a failed attempt, and decide whether the failure is the job's.

No worker can tell by itself whether it or the job is broken. So its failure is only a vote. The
unit goes to the other able workers, and the failure is the job's once they have all failed too.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from rollq.workers.plan.control import (
    end,
    move_on,
    note,
    note_outage,
    pause,
    pause_for,
    release_optimiser,
)
from rollq.workers.plan.entering import enter
from rollq.workers.plan.planner import claimed
from rollq.workers.plan.state import JobState, Vote
from rollq.workers.plan.units import BATCH_STAGES, Unit, UnitState

# What a failure does to the job if it is the job's. `retry` fails it after `unit.attempts`.
Consequence = Literal["none", "retry", "fail", "pause", "pause_for_room"]

MAX_VOTE_LENGTH = 300
MAX_WORKERS_NAMED = 3
DIED = "its worker died. If it was killed for memory, lower the micro-batch sizes."


class Failure(NamedTuple):
    """What went wrong in one attempt."""

    worker: str
    cause: str
    consequence: Consequence = "retry"
    trace: str = ""
    # The worker's machine, if the worker has done other units of this stage of the job.
    proven_host: str | None = None


def untried(state: JobState, unit: Unit, able: Sequence[str]) -> set[str]:
    """Returns those of the able workers that have no open failure in the unit's stage."""
    return set(able) - {vote.worker for vote in state.votes if vote.unit.stage == unit.stage}


def votes_on(state: JobState, unit: Unit) -> list[Vote]:
    """Returns the failures at this unit that nobody has been blamed for yet."""
    return [vote for vote in state.votes if vote.unit == unit]


def give_up(
    state: JobState, now: float, unit: Unit, fence: str, failure: Failure, able: Sequence[str] = ()
) -> None:
    """Ends an attempt that failed. `able` names the workers that could do the unit."""
    entry = claimed(state, unit, fence)
    if not entry:
        return
    entry.lease = None
    entry.retries += 1
    _vote(state, unit, failure)
    is_agreed = _is_agreed(state, unit, able)
    if failure.consequence == "retry" or not is_agreed:
        _note_failure(state, now, unit, failure)
    if is_agreed:
        _blame_the_job(state, now, unit, entry, failure, _naming_workers(state, unit, able))
    elif unit.stage == "update":
        release_optimiser(state, now, failure.worker)
    move_on(state, now)


def cannot_start(state: JobState, now: float, failure: Failure, able: Sequence[str] = ()) -> None:
    """Records that a worker could not take the optimiser, and fails the job if none ever will."""
    if not state.is_active:
        return
    update = Unit("update", state.step + 1)
    _vote(state, update, failure)
    if failure.consequence == "retry":
        note_outage(state, now, failure.worker, failure.cause)
    elif _is_agreed(state, update, able):
        workers = _naming_workers(state, update, able)
        end(state, now, "failed", f"The job cannot start: {failure.cause}{workers}")


def lose_worker(state: JobState, now: float, unit: Unit, fence: str) -> None:
    """Ends an attempt whose worker has died. That always counts, as it cannot be asked again."""
    entry = claimed(state, unit, fence)
    if entry and entry.lease:
        _count_loss(state, now, unit, entry, Failure(entry.lease.worker, DIED), is_free=False)


def break_worker(state: JobState, now: float, unit: Unit, fence: str, failure: Failure) -> None:
    """Ends an attempt after which its worker must exit. It counts only if it is not the first."""
    entry = claimed(state, unit, fence)
    if entry:
        is_first = not entry.has_broken_a_worker
        entry.has_broken_a_worker = True
        _count_loss(state, now, unit, entry, failure, is_free=is_first)
        move_on(state, now)


def sample_again(
    state: JobState, now: float, unit: Unit, fence: str, batches: Sequence[int]
) -> None:
    """Ends an attempt whose input the ledger has lost, and starts those batches afresh."""
    if not claimed(state, unit, fence):
        return
    del state.units[unit]
    for batch in batches:
        for stage in BATCH_STAGES[unit.kind]:
            state.units.pop(unit._replace(stage=stage, batch=batch), None)
        enter(state, now, unit._replace(stage="generate", batch=batch))
    text = (
        f"Redis lost {len(batches)} of the batches of step {unit.step}, which are made again. "
        "If no failover explains that, set its maxmemory-policy to noeviction."
    )
    note(state, now, text)
    move_on(state, now)


def _vote(state: JobState, unit: Unit, failure: Failure) -> None:
    """Keeps the failure as its worker's latest in that stage."""
    vote = Vote(
        worker=failure.worker,
        unit=unit,
        cause=failure.cause[:MAX_VOTE_LENGTH],
        proven_host=failure.proven_host,
    )
    others = [v for v in state.votes if (v.worker, v.unit.stage) != (vote.worker, unit.stage)]
    state.votes = [*others, vote]


def _is_agreed(state: JobState, unit: Unit, able: Sequence[str]) -> bool:
    """Returns whether enough workers have failed for the failure to be the job's.

    In a large pool it is enough that the unit fails on several machines where its like succeed.
    """
    proven_hosts = {vote.proven_host for vote in votes_on(state, unit) if vote.proven_host}
    return not untried(state, unit, able) or len(proven_hosts) >= state.unit.attempts


def _blame_the_job(
    state: JobState, now: float, unit: Unit, entry: UnitState, failure: Failure, workers: str
) -> None:
    cause = failure.cause + workers
    match failure.consequence:
        case "retry":
            _strike(state, now, unit, entry, cause)
        case "fail":
            end(state, now, "failed", f"{_subject(unit)} stopped in {unit.stage}: {cause}")
        case "pause":
            pause_for(state, now, cause)
        case "pause_for_room":
            entry.retries -= 1  # It goes on where it stopped.
            state.votes = []
            pause(state, now, cause)


def _count_loss(
    state: JobState, now: float, unit: Unit, entry: UnitState, failure: Failure, *, is_free: bool
) -> None:
    entry.lease = None
    entry.retries += 1
    _note_failure(state, now, unit, failure)
    if not is_free:
        _strike(state, now, unit, entry, f"{failure.cause} (on {failure.worker})")


def _strike(state: JobState, now: float, unit: Unit, entry: UnitState, cause: str) -> None:
    """Counts an attempt against the job, and fails the job at the last."""
    entry.strikes += 1
    if entry.strikes >= state.unit.attempts:
        place = f"{_subject(unit)} stopped in {unit.stage} after {entry.retries} attempts"
        end(state, now, "failed", f"{place}: {cause}")


def _note_failure(state: JobState, now: float, unit: Unit, failure: Failure) -> None:
    text = f"{unit.key} failed on {failure.worker}: {failure.cause}\n{failure.trace}"
    note(state, now, text.strip())


def _naming_workers(state: JobState, unit: Unit, able: Sequence[str]) -> str:
    """Returns the words after a cause that say where it was met. An inline run needs none."""
    if not able:
        return ""
    latest_first = [vote.worker for vote in reversed(state.votes) if vote.unit.stage == unit.stage]
    named = ", ".join(latest_first[:MAX_WORKERS_NAMED])
    unnamed = len(latest_first) - MAX_WORKERS_NAMED
    return f" (on {named} and {unnamed} more)" if unnamed > 0 else f" (on {named})"


def _subject(unit: Unit) -> str:
    """Returns what the unit is a part of, in the words with which an error begins."""
    if unit.kind == "train":
        return f"Step {unit.step}"
    if unit.kind == "eval":
        return f"The evaluation of step {unit.step}"
    return f"The {unit.kind} of step {unit.step}"
