"""What every engine takes and gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from rollq.pipeline.models.tokens import Ids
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


@dataclass(eq=False)
class Request:
    """A prompt to sample one response to, and the seed of that response."""

    prompt_ids: Ids
    seed: int

    def __post_init__(self) -> None:
        self.prompt_ids = np.asarray(self.prompt_ids, dtype=np.int32)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Request):
            return NotImplemented
        return self.seed == other.seed and np.array_equal(self.prompt_ids, other.prompt_ids)


@dataclass(frozen=True, eq=False)
class Response:
    """The tokens sampled for one request, with their log-probs."""

    # The last is the token that ended the response, if one did.
    token_ids: Ids
    # Tempered and over the whole vocabulary: before top-k and top-p.
    logprobs: NDArray[np.float32]
    finish_reason: Literal["stop", "length"]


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
