"""The GRPO family: advantages from rewards alone, with no critic."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from rollq.pipeline.algorithms.advantages import BY_GROUP, whiten
from rollq.pipeline.algorithms.clipped import Clipped
from rollq.pipeline.algorithms.micro_batch import MicroBatch
from rollq.pipeline.algorithms.samples import Sample, by_group
from rollq.pipeline.metrics.statistics import MAX_LOG_RATIO
from rollq.schemas.metrics import Metrics
from rollq.schemas.sections.algorithms import FamilyConfig


class Grpo(Clipped):
    config: FamilyConfig

    def advantages(self, rewards: Sequence[float | None]) -> Sequence[float]:
        """Of one group. A filtered rollout is among them, and an unscored one is None."""
        return BY_GROUP[self.config.advantage](rewards)

    def prepare(self, samples: Sequence[Sample]) -> Metrics:
        beta = self.config.beta if self.config.kl_in == "reward" else 0.0
        if self.config.advantage == "whitened":
            for sample in samples:
                if sample.reward is None:
                    sample.leave_out()
                else:
                    kl_to_come = sample.log_ratios[::-1].cumsum()[::-1]
                    sample.advantage = sample.reward - beta * kl_to_come
            whiten(samples)
            return {}
        for group in by_group(samples):
            kls = [float((sample.logprobs - sample.ref_logprobs).sum()) for sample in group]
            rewards = [
                sample.reward - beta * kl if beta and sample.reward is not None else sample.reward
                for sample, kl in zip(group, kls, strict=True)
            ]
            for sample, advantage in zip(group, self.advantages(rewards), strict=True):
                sample.advantage = advantage
        return {}

    def examples(self, minibatch: Sequence[Sample]) -> list[list[Sample]]:
        # A subclass's loss may have a gradient where the advantage is 0.
        runs_all = self._kl_weight or type(self) is not Grpo
        return super().examples([s for s in minibatch if runs_all or np.any(s.advantage)])

    def token_losses(self, batch: MicroBatch) -> Tensor:
        losses = super().token_losses(batch)
        if self._kl_weight:
            log_ratio = (batch.ref_logprobs - batch.logprobs).clamp(max=MAX_LOG_RATIO)
            losses = losses + self._kl_weight * (log_ratio.expm1() - log_ratio)
        return losses

    @property
    def _kl_weight(self) -> float:
        return self.config.beta if self.config.kl_in == "loss" else 0.0
