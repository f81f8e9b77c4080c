"""What the update stage asks of an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from torch import Tensor

from rollq.pipeline.algorithms.micro_batch import MicroBatch
from rollq.pipeline.algorithms.samples import Sample
from rollq.schemas.job import Job
from rollq.schemas.metrics import Metrics


class Algorithm(ABC):
    def __init__(self, job: Job) -> None:
        self.job = job
        # All that it may carry from one step to the next.
        self.state: dict[str, float] = {}
        # The means that its loss logs, which are 0 in a step that never computes the loss.
        self.logged = ["clip_ratio_low", "clip_ratio_high"]

    @abstractmethod
    def prepare(self, samples: Sequence[Sample]) -> Metrics:
        """Sees a whole step, to set advantages and leave rollouts out of the loss."""

    @abstractmethod
    def loss(self, batch: MicroBatch) -> Tensor:
        """A sum, which is then divided by the `denominator` of the whole minibatch."""

    def denominator(self, minibatch: Sequence[Sample]) -> float:
        return count_tokens(minibatch)

    def examples(self, minibatch: Sequence[Sample]) -> list[list[Sample]]:
        """The rollouts to run, in lists that a micro-batch never splits."""
        return [[sample] for sample in minibatch if sample.in_loss]

    def means(self, tallies: Mapping[str, float], trained: Sequence[Sample]) -> dict[str, float]:
        return {name: total / max(1, count_tokens(trained)) for name, total in tallies.items()}


def count_tokens(samples: Sequence[Sample]) -> int:
    return sum(int(sample.loss_mask.sum()) for sample in samples)
