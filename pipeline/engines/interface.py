"""What every engine takes and gives."""

from collections.abc import Sequence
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
    """How a token is drawn from its logits. A `top_k` of 0 and a `top_p` of 1 are off."""

    temperature: float
    top_k: int
    top_p: float


@dataclass(eq=False)
class Request:
    """A prompt to sample one response to, with that response's seed and with what ends it."""

    prompt_ids: Ids
    seed: int
    max_new_tokens: int
    eos_ids: frozenset[int] = frozenset()
    stop: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.prompt_ids = np.asarray(self.prompt_ids, dtype=np.int32)


@dataclass(frozen=True, eq=False)
class Response:
    """The tokens sampled for one request, with their log-probs."""

    # The last is the token that ended the response, if one did.
    token_ids: Ids
    # Tempered and over the whole vocabulary: before top-k and top-p.
    logprobs: NDArray[np.float32]
    finish_reason: Literal["stop", "length"]


class Engine(Protocol):
    """A stream of responses from a version of the policy: requests go in, and come out finished.

    A response depends on its request's seed, and not on the other requests. After an error the
    engine has no request left.
    """

    # How many rollouts it samples at once. Further requests wait inside it.
    budget: Budget

    @property
    def wants_more(self) -> bool:
        """Whether it has room for another batch, and may be given one whenever that is ready."""

    def start(self, version: Version, sampling: Sampling) -> None:
        """Drops any unfinished request, and gets ready to sample from this version."""

    def add(self, request: Request) -> None:
        """Queues a request."""

    def take(self) -> dict[Request, Response]:
        """Samples for a while, and returns the requests that have finished, which may be none."""

    def sleep(self) -> None:
        """Gives up the engine's own GPU memory, until it is used again."""

    def close(self) -> None:
        """Frees all that the engine has loaded or started."""
