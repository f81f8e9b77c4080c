"""Supervised fine-tuning: the cross-entropy of the responses in the data."""

from collections.abc import Sequence

from torch import Tensor

from rollq.pipeline.algorithms.algorithm import Algorithm
from rollq.pipeline.algorithms.micro_batch import MicroBatch
from rollq.pipeline.algorithms.samples import Sample
from rollq.schemas.metrics import Metrics


class Sft(Algorithm):
    """The mean negative log-prob of the tokens that the assistant wrote."""

    def prepare(self, samples: Sequence[Sample]) -> Metrics:
        for sample in samples:
            sample.advantage = float(sample.in_loss)
        return {}

    def loss(self, batch: MicroBatch) -> Tensor:
        return -batch.sums(batch.logprobs).sum()
