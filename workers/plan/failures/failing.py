"""The transitions that end a failed attempt, and fail or pause a job that is to blame."""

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
from rollq.workers.plan.failures import voting
from rollq.workers.plan.failures.voting import Able
from rollq.workers.plan.leases import is_free
from rollq.workers.plan.planner import claimed
from rollq.workers.plan.state import JobState, Vote
from rollq.workers.plan.units import Unit, UnitState

# What a failure does to the job if it is the job's. `retry` fails it after `unit.attempts`.
Consequence = Literal["none", "retry", "fail", "pause", "pause_for_room"]

MAX_VOTE_LENGTH = 300
DIED = "its worker died. If it was killed for memory, lower the micro-batch sizes."


class Failure(NamedTuple):
    """What went wrong in one attempt."""

    worker: str
    cause: str
    consequence: Consequence = "retry"
    trace: str = ""
    # These four are as in a `Vote`.
    kind: str = ""
    host: str = ""
    is_proven: bool = False
    is_in_job_code: bool = False

    def as_vote(self, unit: Unit) -> Vote:
        return Vote(
            worker=self.worker,
            unit=unit,
            cause=self.cause[:MAX_VOTE_LENGTH],
            kind=self.kind,
            host=self.host,
            is_proven=self.is_proven,
            is_in_job_code=self.is_in_job_code,
        )


def give_up(
    state: JobState, now: float, unit: Unit, fence: str, failure: Failure, able: Sequence[Able] = ()
) -> None:
    """Ends an attempt that failed. `able` has the workers that could do the unit."""
    entry = claimed(state, unit, fence)
    if not entry:
        return
    entry.lease = None
    entry.retries += 1
    voting.cast(state, failure.as_vote(unit))
    is_agreed = voting.is_agreed(state, unit, able)
    is_disputed = is_agreed and voting.ask_dissenters_again(state, unit.stage, failure.kind, able)
    if is_disputed:
        failure = failure._replace(consequence="retry")
    if failure.consequence == "retry" or not is_agreed:
        _note_failure(state, now, unit, failure)
    if is_agreed:
        _blame_the_job(state, now, unit, entry, failure, _naming_workers(state, unit, able))
    if state.served_as(unit.stage) == "update" and (is_disputed or not is_agreed):
        release_optimiser(state, now, failure.worker)
    move_on(state, now)


def cannot_start(state: JobState, now: float, failure: Failure, able: Sequence[Able] = ()) -> None:
    """Records that a worker could not take the optimiser, and fails the job if none ever will."""
    if not state.is_active or not is_free(state.holder, now):
        return
    update = Unit("update", state.step + 1)
    voting.cast(state, failure.as_vote(update))
    if failure.consequence == "retry":
        note_outage(state, now, failure.worker, failure.cause)
    elif voting.is_agreed(state, update, able):
        workers = _naming_workers(state, update, able)
        end(state, now, "failed", f"The job cannot start: {failure.cause}{workers}")


def lose_worker(state: JobState, now: float, unit: Unit, fence: str) -> None:
    """Ends an attempt whose worker has died. That always counts, as it cannot be asked again."""
    entry = claimed(state, unit, fence)
    if entry and entry.lease:
        _count_loss(state, now, unit, entry, Failure(entry.lease.worker, DIED), counts=True)


def break_worker(state: JobState, now: float, unit: Unit, fence: str, failure: Failure) -> None:
    """Ends an attempt after which its worker must exit. It counts only if it is not the first."""
    entry = claimed(state, unit, fence)
    if entry:
        is_first = not entry.has_broken_a_worker
        entry.has_broken_a_worker = True
        _count_loss(state, now, unit, entry, failure, counts=not is_first)
        move_on(state, now)


def sample_again(
    state: JobState, now: float, unit: Unit, fence: str, batches: Sequence[int]
) -> None:
    """Ends an attempt whose input the ledger has lost, and starts those batches afresh."""
    if not claimed(state, unit, fence):
        return
    del state.units[unit]
    for batch in batches:
        for stage in state.stages_of(unit.kind):
            state.units.pop(unit._replace(stage=stage, batch=batch), None)
        enter(state, now, unit._replace(stage="generate", batch=batch))
    text = (
        f"Redis lost {len(batches)} of the batches of step {unit.step}, which are made again. "
        "If no failover explains that, set its maxmemory-policy to noeviction."
    )
    note(state, now, text)
    move_on(state, now)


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
    state: JobState, now: float, unit: Unit, entry: UnitState, failure: Failure, *, counts: bool
) -> None:
    entry.lease = None
    entry.retries += 1
    _note_failure(state, now, unit, failure)
    if counts:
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


def _naming_workers(state: JobState, unit: Unit, able: Sequence[Able]) -> str:
    """Returns the words after a cause that say where it was met. An inline run needs none."""
    return voting.naming_workers(voting.failures_in(state, unit.stage)) if able else ""


def _subject(unit: Unit) -> str:
    """Returns what the unit is a part of, in the words with which an error begins."""
    if unit.kind == "train":
        return f"Step {unit.step}"
    if (unit.kind, unit.step) == ("version", 0):
        return "The copy of the starting model"
    if unit.kind == "eval":
        return f"The evaluation of step {unit.step}"
    return f"The {unit.kind} of step {unit.step}"
