"""The one table that says whose fault an error is, and what becomes of the job if it is the job's.

| whose | what happens |
|---|---|
| a service's | The unit is handed back, and the worker waits. The job shows the reason. |
| the job's | It fails or pauses at once. |
| undecided | The unit goes to other workers. If one succeeds the fault was this worker's, which |
| | stands aside. If all fail it is the job's. |
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from rollq.pipeline.system.memory import is_out_of_memory
from rollq.pipeline.system.user_code import raised_in_user_code
from rollq.pipeline.training.trainer import NodeAway
from rollq.schemas.errors import RewardFailing, RollqError, ServiceAway
from rollq.schemas.job import Stage
from rollq.schemas.report import Report
from rollq.workers.faults import NoRoom, StoreRefuses, is_disk_full
from rollq.workers.plan.failures.failing import Consequence


class Hung(RollqError):
    """A unit has made no progress for longer than its job allows."""


class MostlyUnscored(RollqError):
    """A reward or an environment has failed on most of a batch, as it might not elsewhere."""


class Blame(NamedTuple):
    """One row of the table. Its `wording` may name the cause, the job's id and the step."""

    applies: Callable[[Exception, Stage], bool]
    whose: Literal["service", "job", "undecided"]
    consequence: Consequence
    wording: str = "{cause}"


def _is(*kinds: type[Exception]) -> Callable[[Exception, Stage], bool]:
    return lambda error, stage: isinstance(error, kinds)


def _fails_the_step(error: Exception, stage: Stage) -> bool:
    """The update only counts a reward's failures, on which other workers have had their say."""
    return isinstance(error, RewardFailing) and stage == "update"


_THEN_RESUME = " Then run `rollq resume {job_id}`."
_DISK_FULL = "The disk is full, in the store or on the worker: {cause}. Free some." + _THEN_RESUME
_REWARD_FAILS = (
    "In step {step}, {cause} Remove the cause, and `rollq resume {job_id}` tries the step again. "
    "Changed code needs a new job, which `rollq submit JOB --from` can start from here."
)
_NO_MEMORY = "{cause} Smaller micro-batches did not help: use a smaller model or a larger device."

# The first row that applies counts.
TABLE = (
    Blame(_is(ServiceAway, NodeAway), "service", "none"),
    # It may be this worker's credentials that the store refuses.
    Blame(_is(StoreRefuses), "undecided", "pause_for_room", "{cause}" + _THEN_RESUME),
    Blame(_is(NoRoom), "job", "pause_for_room", "{cause}" + _THEN_RESUME),
    Blame(lambda error, stage: is_disk_full(error), "undecided", "pause_for_room", _DISK_FULL),
    Blame(_fails_the_step, "job", "pause", _REWARD_FAILS),
    Blame(_is(RewardFailing), "undecided", "pause", _REWARD_FAILS),
    Blame(_is(MostlyUnscored), "undecided", "none"),
    Blame(_is(Hung), "undecided", "retry"),
    # Any other error of ours would only recur on this worker.
    Blame(_is(RollqError), "undecided", "fail"),
    Blame(lambda error, stage: is_out_of_memory(error), "undecided", "retry", _NO_MEMORY),
    Blame(_is(Exception), "undecided", "retry"),
)


def blame_for(error: Exception, stage: Stage) -> Blame:
    return next(row for row in TABLE if row.applies(error, stage))


def is_in_job_code(error: Exception) -> bool:
    """Returns whether the job's own code raised the error, and no machine's want explains it."""
    is_of_a_machine = isinstance(error, OSError | ImportError | MemoryError)
    return raised_in_user_code(error) and not is_of_a_machine and not is_out_of_memory(error)


def mostly_unscored(report: Report) -> MostlyUnscored | None:
    """Returns the error for a reward or environment that failed on most of a unit's rollouts."""
    crashes = report.episode_failures
    if crashes and 2 * crashes.count > report.episodes:
        cause = crashes.first_cause
        return MostlyUnscored(f"the environment failed in most of a batch, first with {cause}")
    for name, failures in report.reward_failures.items():
        if 2 * failures.count > report.reward_rollouts.get(name, 0):
            cause = failures.first_cause
            return MostlyUnscored(f"reward '{name}' failed on most of a batch, first with {cause}")
    return None
