"""What the logprob stage asks of a teacher."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from rollq.pipeline.models.tokens import Tokens, all_segments
from rollq.schemas.errors import RollqError

Logprobs = NDArray[np.float32]

# For an id in the padding of the policy's embedding, which is no token and has no row in a teacher.
UNKNOWN_LOGPROB = -30.0


class Teacher(ABC):
    """A frozen model that takes the ids below `known_ids`, and `context` tokens at a time."""

    known_ids: int
    context: int | None

    def logprobs(self, rollouts: Sequence[Tokens], temperature: float) -> list[Logprobs]:
        """Returns the log-prob of each response token, for each rollout."""
        segments = all_segments(rollouts)
        longest = max(len(segment.prompt_ids) + len(segment.response_ids) for segment in segments)
        if self.context and longest > self.context:
            raise RollqError(on_short_context(self.context, longest))
        last_id = self.known_ids - 1
        readable = [
            Tokens(one.prompt_ids.clip(max=last_id), one.response_ids.clip(max=last_id))
            for one in segments
        ]
        scores = np.concatenate(self._score(readable, temperature))
        ends = np.cumsum([len(rollout.response_ids) for rollout in rollouts])
        return [
            np.where(rollout.response_ids > last_id, np.float32(UNKNOWN_LOGPROB), row)
            for rollout, row in zip(rollouts, np.split(scores, ends[:-1]), strict=True)
        ]

    @abstractmethod
    def _score(self, rollouts: Sequence[Tokens], temperature: float) -> list[Logprobs]:
        """Does what `logprobs` does, for single segments that the teacher can read."""

    @abstractmethod
    def move_to(self, device: torch.device, *, non_blocking: bool = False) -> None:
        """Moves any weights: to the CPU while vLLM or another job has the GPU, and back."""


def on_short_context(context: int, tokens: int) -> str:
    return (
        f"algorithm.teacher: it reads at most {context:,} tokens, and a rollout may have "
        f"{tokens:,}. Lower generate.max_new_tokens or data.max_prompt_tokens, or give the teacher "
        "a longer context."
    )
