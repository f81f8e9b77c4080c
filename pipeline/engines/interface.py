"""What every engine takes and gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from rollq.pipeline.system.memory import Budget
from rollq.pipeline.versions import Version

NOT_FINITE = "the model's logits are not finite. Lower train.learning_rate."


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    eos_ids: frozenset[int]
    stop: Sequence[str] = ()


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    seed: int


@dataclass
class Response:
    # With the token that ended it, if one did.
    token_ids: list[int] = field(default_factory=list)
    # Tempered and over the whole vocabulary: before top-k and top-p.
    logprobs: list[float] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] = "length"


# Gives the requests of a later call, with the same version and settings, or none.
Ahead = Callable[[], Sequence[Request]]


class Engine(Protocol):
    budget: Budget

    def load(self, version: Version) -> None:
        """What `generate` does first, if it does not hold that version."""

    def generate(
        self, version: Version, requests: Sequence[Request], sampling: Sampling, ahead: Ahead = list
    ) -> list[Response]:
        """One response for each request. It depends on the request's seed, not on the others.

        An engine with room to spare may start on what `ahead` gives. Those calls must follow next.
        """

    def sleep(self) -> None:
        """Gives up the GPU memory that it has of its own, until the next `generate`."""

    def close(self) -> None: ...
