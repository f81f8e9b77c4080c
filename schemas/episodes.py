"""What is recorded of an episode beside its tokens, in a rollout's `episode` column."""

from typing import Any, Literal, get_args

from pydantic import BaseModel

Ending = Literal["answered", "done", "invalid_call", "max_turns", "length", "failed"]
ENDINGS: tuple[Ending, ...] = get_args(Ending)
# What each ending means, to follow "The episode ended".
HOW_IT_ENDED: dict[Ending, str] = {
    "answered": "with a turn that called no tool, or when the agent returned",
    "done": "when the environment's `step` said that it was done",
    "invalid_call": "with a turn whose only tool calls could not be read",
    "max_turns": "at `environment.max_turns`",
    "length": "at `generate.max_new_tokens`",
    "failed": "unscored, as its environment or agent crashed or hung",
}


class Turn(BaseModel):
    """One turn of the policy."""

    # The place of its message in the episode's `messages`.
    message: int
    tokens: int
    # When it was asked for, in seconds since the episode began, and how long it then took.
    start: float
    seconds: float


class ToolCall(BaseModel):
    """One call of a tool. Of an agent's calls only the turn and the name are known."""

    # The number of the turn that made it, from 0.
    turn: int
    name: str
    seconds: float = 0.0
    failed: bool = False


class EpisodeRecord(BaseModel):
    """How an episode went."""

    ending: Ending = "answered"
    # The cause, if it failed.
    error: str | None = None
    # In seconds since 1970.
    started_at: float = 0.0
    seconds: float = 0.0
    turns: list[Turn] = []
    calls: list[ToolCall] = []
    # The score, details and error from each reward that was computed in the episode, by its name.
    scores: dict[str, tuple[float | None, dict[str, Any] | None, str | None]] = {}
