"""A language model as RL sees it: log-probs of responses, and next-token logits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from rollq.pipeline.models.parts import Columns, Part, in_parts, parts_of
from rollq.pipeline.models.tokens import Tokens

# Not at run time, so that a user's file with an algorithm and a reward loads seconds sooner.
if TYPE_CHECKING:
    from transformers import PreTrainedModel

# From hidden states, [tokens, width], to one value for each, [tokens].
Head = Callable[[Tensor], Tensor]


class TokenScores(NamedTuple):
    """What a policy makes of responses: a float32 for each token, rollout after rollout."""

    logprobs: Tensor
    entropy: Tensor | None = None
    values: Tensor | None = None


class Decoder(Protocol):
    """A set of distinct sequences, each in a slot, that grow by a token at a time."""

    # The logits of each slot's next token: [slots, vocabulary].
    logits: Tensor

    @property
    def can_add(self) -> bool:
        """Whether prompts that are added would share each forward pass with the other slots."""

    def add(self, prompts: Sequence[list[int]]) -> None:
        """Gives each prompt a new slot, after the present ones, and updates `logits`."""

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        """Makes slot i the old slot `parents[i]` followed by `tokens[i]`, and updates `logits`."""


class Policy(ABC):
    """A language model that scores responses and decodes new ones, computing in `dtype`."""

    def __init__(
        self,
        model: "PreTrainedModel",
        dtype: torch.dtype,
        head_dtype: torch.dtype | None = None,
        notice: str | None = None,
    ) -> None:
        # Never switched to training mode, so dropout is off in the update as well.
        self.model = model.eval()
        self.dtype = dtype
        # The precision of the output head's product.
        self.head_dtype = head_dtype or dtype
        self.device = model.device
        # The settings of the text model, which a multimodal checkpoint has inside its own.
        self.config = model.config.get_text_config()
        # A warning for the user about how this model is run, if there is one.
        self.notice = notice

    @property
    def body(self) -> "PreTrainedModel":
        """The text model without its output head."""
        is_multimodal = self.config is not self.model.config
        body: PreTrainedModel = self.model.get_decoder() if is_multimodal else self.model.base_model
        return body

    @property
    def width(self) -> int:
        """The size of the last hidden state."""
        return int(self.model.get_output_embeddings().weight.shape[1])

    def autocast(self) -> torch.autocast:
        reduced = self.dtype != torch.float32
        return torch.autocast(self.device.type, torch.bfloat16, enabled=reduced)

    def accumulating(self) -> AbstractContextManager[None]:
        """Goes around a forward and its backward pass. The weights' `grad` is whole after it."""
        return nullcontext()

    def score(
        self,
        rollouts: Sequence[Tokens],
        temperature: float,
        entropy: bool = False,
        head: Head | None = None,
    ) -> TokenScores:
        """Returns the log-prob of each response token, and its entropy and value if asked.

        The distribution is the softmax of logits / temperature, over the whole vocabulary.
        """
        columns = self._in_parts(
            lambda part: self.score_at_once(part, temperature, entropy, head), rollouts
        )
        return TokenScores._make(columns)

    def values(self, rollouts: Sequence[Tokens], head: Head) -> Tensor:
        """Applies the head to the hidden state that predicts each response token."""
        (values,) = self._in_parts(lambda part: (self.values_at_once(part, head),), rollouts)
        assert values is not None
        return values

    @abstractmethod
    def score_at_once(
        self, rollouts: Part, temperature: float, entropy: bool, head: Head | None
    ) -> TokenScores:
        """Does what `score` does, in one forward pass."""

    @abstractmethod
    def values_at_once(self, rollouts: Part, head: Head) -> Tensor:
        """Does what `values` does, in one forward pass."""

    @abstractmethod
    def decoder(self, prompts: Sequence[list[int]], rollouts: int, new_tokens: int) -> Decoder:
        """Starts a decoder with a slot for each prompt, and room for these rollouts and tokens."""

    def added_tokens(self, previous: Tokens | None, rollout: Tokens) -> int:
        """Counts the tokens that a rollout adds to a micro-batch that is sorted by its ids."""
        return sum(len(segment.input_ids) for segment in rollout.segments)

    def _in_parts(self, compute: Callable[[Part], Columns], rollouts: Sequence[Tokens]) -> Columns:
        return in_parts(compute, parts_of(rollouts, self.added_tokens))


def tempered_logprobs(logits: Tensor, temperature: float) -> Tensor:
    """Returns the log-softmax of logits / temperature over the last dimension, in float32."""
    logits = logits.float()
    tempered = logits if temperature == 1 else logits / temperature
    return tempered.log_softmax(-1)
