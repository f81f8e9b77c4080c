"""The messages between a worker and the process of one episode.

That process leads. It sends events, each as its kind and its fields, and only `Asking` is answered.
"""

from typing import Any, Literal, NamedTuple

from rollq.pipeline.data.turns import Message
from rollq.schemas.episodes import Ending

# The limit that leaves an episode no further turn.
Limit = Literal["max_turns", "length"]
LIMIT_KEYS = {"max_turns": "environment.max_turns", "length": "generate.max_new_tokens"}
# How many empty turns an agent gets past a limit, before it gets errors.
EMPTY_TURNS = 100


class Opening(NamedTuple):
    """What an episode starts from."""

    row: dict[str, Any]
    # The row's prompt, with any system prompt.
    messages: list[Message]
    # The same for all the rollouts of a group.
    seed: int
    group: int
    finished_steps: int


class Asking(NamedTuple):
    """The event that asks the policy for a turn."""

    messages: list[Message]
    # An agent's tools. With None they are the job's.
    tools: list[dict[str, Any]] | None = None
    may_call: bool = True
    max_tokens: int | None = None
    stop: list[str] = []  # noqa: RUF012


class Reply(NamedTuple):
    """The answer to `Asking`. Without a message no turn was sampled, for the `limit` or `error`."""

    message: Message | None = None
    # The turn as it was sampled.
    text: str = ""
    ids: list[int] = []  # noqa: RUF012
    prompt_tokens: int = 0
    is_cut_off: bool = False
    has_invalid_call: bool = False
    limit: Limit | None = None
    error: str | None = None


class Working(NamedTuple):
    """The event that says how long the next may take. With None, something else bounds that."""

    seconds: float | None


class Called(NamedTuple):
    """The event that a tool was called."""

    name: str
    seconds: float = 0.0
    failed: bool = False


class Warned(NamedTuple):
    """The event that the user should know something."""

    kind: str
    text: str


class Ended(NamedTuple):
    """The last event of an episode that was played to its end, or whose own code failed."""

    ending: Ending
    # An `Outcome` for each reward that was computed here, by its name.
    scores: dict[str, Any] = {}  # noqa: RUF012
    error: str | None = None


class Aborted(NamedTuple):
    """The last event of an episode that this worker cannot play, as it lacks its sandbox."""

    cause: str
    is_service_away: bool


Event = Asking | Working | Called | Warned | Ended | Aborted
EVENTS = {kind.__name__: kind for kind in (Asking, Working, Called, Warned, Ended, Aborted)}


def gave_no_reward(limit: Limit) -> Warned:
    """Returns the warning about an agent that did not return once it had reached a limit."""
    return Warned(
        "agent_unfinished",
        f"The agent raised or kept asking when it reached {LIMIT_KEYS[limit]}, so such episodes "
        "lack its reward, and the mean reward may be too high. Raise that limit, or have the agent "
        "return when a turn is empty.",
    )


def as_sent(event: Event) -> list[Any]:
    return [type(event).__name__, event]


def as_event(sent: list[Any]) -> Event:
    kind, fields = sent
    event: Event = EVENTS[kind](*fields)
    return event
