"""What the update stage asks of an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from rollq.pipeline.algorithms.micro_batch import MicroBatch
from rollq.pipeline.algorithms.samples import PerToken, Sample
from rollq.schemas.job import Job
from rollq.schemas.metrics import Metrics
from rollq.schemas.token_columns import joined


class Algorithm(ABC):
    """The base class of algorithms, which turn a step's rollouts into a loss.

    In each step the update stage calls `prepare` once, `denominator` and `examples` for each
    minibatch, `loss` for each micro-batch of those examples, and at the end `means`.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        # All that the algorithm may carry from one step to the next. Checkpoints save it.
        self.state: dict[str, float] = {}
        # The names of the means that `loss` logs. They are 0 in a step that never calls it.
        self.logged = ["clip_ratio_low", "clip_ratio_high"]

    @abstractmethod
    def prepare(self, samples: Sequence[Sample]) -> Metrics:
        """Sets the advantages of a whole step's samples, and returns any metrics of its own.

        It may also leave samples out of the loss.
        """

    @abstractmethod
    def loss(self, batch: MicroBatch) -> Tensor:
        """Returns a micro-batch's loss as a sum, to be divided by the minibatch's `denominator`."""

    def denominator(self, minibatch: Sequence[Sample]) -> float:
        """Returns what a minibatch's summed loss is divided by: by default, its token count."""
        return count_tokens(minibatch)

    def examples(self, minibatch: Sequence[Sample]) -> list[list[Sample]]:
        """Returns the samples to run the model on, in lists that a micro-batch never splits."""
        return [[sample] for sample in minibatch if sample.in_loss]

    def means(self, tallies: Mapping[str, float], trained: Sequence[Sample]) -> dict[str, float]:
        """Turns the step's summed tallies into metrics: by default, means over trained tokens."""
        tokens = max(1, count_tokens(trained))
        return {name: total / tokens for name, total in tallies.items()}


def count_tokens(samples: Sequence[Sample]) -> int:
    """Counts the tokens in the samples' loss masks."""
    return sum(int(np.count_nonzero(sample.loss_mask)) for sample in samples)


def in_loss_mask(samples: Sequence[Sample], values_of: Callable[[Sample], ArrayLike]) -> PerToken:
    """Returns a value for each token in the samples' loss masks, sample after sample.

    `values_of` gives a sample's value for each of its tokens, or one for all.
    """
    rows = (
        np.broadcast_to(values_of(sample), sample.loss_mask.shape)[sample.loss_mask]
        for sample in samples
    )
    return joined(rows, count_tokens(samples))
