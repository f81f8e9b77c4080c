"""A language model as RL sees it: log-probs of responses, and next-token logits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

Head = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Tokens:
    """One rollout's token ids."""

    prompt: list[int]
    response: list[int]

    @property
    def inputs(self) -> list[int]:
        """The last token is predicted and predicts nothing, so the model never runs on it."""
        return self.prompt + self.response[:-1]


class TokenScores(NamedTuple):
    """One float32 value for each response token, rollout after rollout."""

    logprobs: Tensor
    entropy: Tensor | None = None
    values: Tensor | None = None


class Decoder(Protocol):
    """Distinct sequences that grow by a token at a time, each in a slot."""

    # [slots, vocabulary]
    logits: Tensor

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        """Slot i becomes the old slot `parents[i]` followed by `tokens[i]`."""


class Policy(ABC):
    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, notice: str | None = None):
        # Never switched to training mode, so dropout is off in the update as well.
        self.model = model.eval()
        self.dtype = dtype
        self.device = model.device
        self.notice = notice

    @property
    def width(self) -> int:
        """Of the last hidden state."""
        return int(self.model.get_output_embeddings().weight.shape[1])

    def autocast(self) -> torch.autocast:
        reduced = self.dtype != torch.float32
        return torch.autocast(self.device.type, torch.bfloat16, enabled=reduced)

    @abstractmethod
    def score(
        self,
        rollouts: Sequence[Tokens],
        temperature: float,
        entropy: bool = False,
        head: Head | None = None,
    ) -> TokenScores:
        """Under the softmax of logits / temperature, over the whole vocabulary."""

    def values(self, rollouts: Sequence[Tokens], head: Head) -> Tensor:
        """What the head makes of the hidden state that predicts each response token."""
        values = self.score(rollouts, 1.0, head=head).values
        assert values is not None
        return values

    @abstractmethod
    def decoder(self, prompts: Sequence[list[int]], rollouts: int, new_tokens: int) -> Decoder:
        """Starts with a slot for each prompt, and has room for this many rollouts and tokens."""

    def added_tokens(self, previous: Tokens | None, rollout: Tokens) -> int:
        """The tokens that a rollout adds to a micro-batch whose rollouts are sorted by `inputs`."""
        return len(rollout.inputs)


def tempered_logprobs(logits: Tensor, temperature: float) -> Tensor:
    logits = logits.float()
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def entropy_of(logprobs: Tensor) -> Tensor:
    finite = logprobs.detach().clamp(min=torch.finfo(logprobs.dtype).min)
    return -finite.exp().mul_(finite).sum(-1)
