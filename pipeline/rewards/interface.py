"""Defines what every type of reward is: a function from rollouts to outcomes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

AnswerNeed = Literal["no", "if_any", "required"]
# What one call holds: any rollouts, whole groups, a single rollout, or several that are awaited
# at once, each with its own time limit.
Calls = Literal["any", "groups", "single", "awaited"]


@dataclass(frozen=True)
class Needs:
    """What a reward reads of the rows that it scores, and how it is to be called."""

    reference_answer: AnswerNeed = "no"
    # The columns in which its convention looks for that answer, before the usual ones.
    answer_columns: Sequence[str] = ()
    # The columns that every row must have.
    in_every_row: Sequence[str] = ()
    # The columns that at least one row must have. A row that lacks one gives None.
    in_some_row: Sequence[str] = ()
    calls: Calls = "any"
    # Whether it takes the instance of the episode's environment.
    reads_environment: bool = False


class Chat(TypedDict):
    """An episode's conversation, and the place in it of the policy's first turn."""

    messages: list[dict[str, Any]]
    first_turn: int


class Rollout(TypedDict):
    """What a reward is given of one rollout."""

    finished_steps: int
    group: int
    finish_reason: str
    data: dict[str, Any]
    # Of an episode, its last turn, and the ids of all its turns.
    response: str
    response_ids: list[int]
    chat: NotRequired[Chat]
    # Only a reward that runs in the episode's process gets it.
    environment: NotRequired[Any]


def made_up_rollout(row: dict[str, Any], response: str, response_ids: list[int]) -> Rollout:
    """Returns a rollout on which to try a reward before the job starts."""
    return Rollout(
        finished_steps=0,
        group=0,
        finish_reason="stop",
        data=row,
        response=response,
        response_ids=response_ids,
    )


class BatchRollout(TypedDict):
    """A rollout of a batch, as the stage has it. The reward's process makes a `Rollout` of it."""

    finished_steps: int
    group: int
    finish_reason: str
    # It is not sent. The reward's process reads it from `place`.
    data: dict[str, Any]
    # A file of the job's inputs, and the start and the end of the row's JSON in it.
    place: tuple[str, int, int]
    response: str
    # As int32.
    response_ids: bytes
    chat: NotRequired[Chat]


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
    # Loads what would slow the first call. It is not run until the job has its model's files.
    warm_up: Callable[[], None] = lambda: None


def one_by_one(score: Callable[[Rollout], Outcome | float | None]) -> LoadedReward:
    """Makes a reward of a function that scores a single rollout."""
    return LoadedReward(lambda rollouts: list(map(score, rollouts)))
