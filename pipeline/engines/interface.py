"""What every engine takes and gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from rollq.pipeline.system.memory import Budget
from rollq.pipeline.versions import Version

NOT_FINITE = "the model's logits are not finite. Lower train.learning_rate."


@dataclass(frozen=True)
class Sampling:
    """How to sample, and when a response ends. A `top_k` of 0 and a `top_p` of 1 are off."""

    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    eos_ids: frozenset[int]
    stop: Sequence[str] = ()


@dataclass(frozen=True)
class Request:
    """A prompt to sample one response to, and the seed of that response."""

    prompt_ids: list[int]
    seed: int


@dataclass
class Response:
    """The tokens sampled for one request, with their log-probs."""

    # The last is the token that ended the response, if one did.
    token_ids: list[int] = field(default_factory=list)
    # Tempered and over the whole vocabulary: before top-k and top-p.
    logprobs: list[float] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] = "length"


# Returns the requests of a later call with the same version and settings, or an empty list.
Ahead = Callable[[], Sequence[Request]]


class Engine(Protocol):
    """What samples responses from a version of the policy."""

    # How many rollouts it samples at once.
    budget: Budget

    def load(self, version: Version) -> None:
        """Loads a version, unless it is loaded. `generate` does this too."""

    def generate(
        self, version: Version, requests: Sequence[Request], sampling: Sampling, ahead: Ahead = list
    ) -> list[Response]:
        """Samples a response for each request, which depends on its seed and not on the others.

        An engine with room to spare may start on what `ahead` gives. Those calls must follow next.
        """

    def sleep(self) -> None:
        """Gives up the engine's own GPU memory, until the next `generate`."""

    def close(self) -> None:
        """Frees all that the engine has loaded or started."""
