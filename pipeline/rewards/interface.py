"""Defines what every type of reward is: a function from rollouts to outcomes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict


@dataclass(frozen=True)
class Needs:
    """What a reward reads of the rows that it scores."""

    reference_answer: bool = False
    # The columns that every row must have.
    in_every_row: Sequence[str] = ()
    # The columns that at least one row must have. A row that lacks one gives None.
    in_some_row: Sequence[str] = ()


class Rollout(TypedDict):
    """What a reward is given of one rollout."""

    finished_steps: int
    data: dict[str, Any]
    response: str
    response_ids: list[int]


class BatchRollout(TypedDict):
    """A rollout of a batch, as the stage has it. The reward's process makes a `Rollout` of it."""

    finished_steps: int
    # It is not sent. The reward's process reads it from `place`.
    data: dict[str, Any]
    # A file of the job's inputs, and the start and the end of the row's JSON in it.
    place: tuple[str, int, int]
    response: str
    # As int32.
    response_ids: bytes


# What can be scored. A made-up `Rollout` is sent as it is.
ToScore = Rollout | BatchRollout


class Outcome(NamedTuple):
    """What a reward made of one rollout. With neither score nor error, it does not apply to it."""

    score: float | None = None
    details: dict[str, Any] | None = None
    error: str | None = None


class InputSize(NamedTuple):
    """How much of a rollout a reward model reads."""

    tokens: int = 0
    is_truncated: bool = False


class LoadedReward(NamedTuple):
    """A reward that is ready to score, in the process that runs it."""

    # Gives for each rollout an Outcome, a number, None, or a dictionary with a `score`.
    function: Callable[[Sequence[Rollout]], Any]
    needs: Needs = Needs()
    measure: Callable[[Rollout], InputSize] = lambda rollout: InputSize()


def one_by_one(score: Callable[[Rollout], float | None]) -> LoadedReward:
    """Makes a reward of a function that scores a single rollout."""
    return LoadedReward(lambda rollouts: list(map(score, rollouts)))
