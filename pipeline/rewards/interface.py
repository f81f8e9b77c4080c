"""A reward as a function from rollouts to outcomes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict


@dataclass(frozen=True)
class Needs:
    """What a reward reads of the rows that it scores."""

    gold: bool = False
    in_every_row: Sequence[str] = ()
    # A row that lacks one of these gives None.
    in_some_row: Sequence[str] = ()


class Rollout(TypedDict):
    finished_steps: int
    data: dict[str, Any]
    response: str
    response_ids: list[int]


class Outcome(NamedTuple):
    """With neither a score nor an error, the reward does not apply to the rollout."""

    score: float | None = None
    details: dict[str, Any] | None = None
    error: str | None = None


class LoadedReward(NamedTuple):
    # For each rollout an Outcome, a number, None, or a dictionary with a `score`.
    function: Callable[[Sequence[Rollout]], Any]
    needs: Needs = Needs()
    # The tokens that a reward model reads of a rollout, and whether it had to leave out more.
    measure: Callable[[Rollout], tuple[int, bool]] = lambda rollout: (0, False)


def one_by_one(score: Callable[[Rollout], float | None]) -> LoadedReward:
    return LoadedReward(lambda rollouts: list(map(score, rollouts)))
