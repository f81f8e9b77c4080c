"""The clipped policy gradient that PPO and the GRPO family share."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rollq.pipeline.algorithms.algorithm import Algorithm, count_tokens
from rollq.pipeline.algorithms.micro_batch import MicroBatch
from rollq.pipeline.algorithms.samples import Sample
from rollq.pipeline.metrics.statistics import MAX_LOG_RATIO
from rollq.schemas.job import Job
from rollq.schemas.sections.algorithms.base import ClippedConfig


class Clipped(Algorithm):
    """The base class of algorithms whose loss is a policy gradient with a clipped ratio."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert isinstance(job.algorithm, ClippedConfig)
        self.config: ClippedConfig = job.algorithm
        if job.importance_cap:
            self.logged += ["importance_weight", "importance_capped_fraction"]
        if self.config.clipping == "weight":
            self.logged += ["weight_clip_ratio"]

    def token_losses(self, batch: MicroBatch) -> Tensor:
        """Returns the loss of each token, [rollouts, tokens], before the mask is applied."""
        advantages = batch.advantages
        ratio = self._ratio(batch, batch.logprobs - batch.old_logprobs)
        lowest = 1 - self.config.epsilon_low
        highest = 1 + self.config.epsilon_high
        bounded = ratio.detach().clamp(lowest, highest)
        if self.config.clipping == "weight":
            # The bounded ratio only weighs the log-prob, so every token keeps its gradient.
            batch.log_token_mean("weight_clip_ratio", (bounded != ratio) & (advantages != 0))
            losses = -advantages * bounded * batch.logprobs
        else:
            # A token loses its gradient once it has moved far enough the way its advantage points.
            clipped_low = (ratio < lowest) & (advantages < 0)
            clipped_high = (ratio > highest) & (advantages > 0)
            batch.log_token_mean("clip_ratio_low", clipped_low)
            batch.log_token_mean("clip_ratio_high", clipped_high)
            losses = -advantages * torch.where(clipped_low | clipped_high, bounded, ratio)
        cap = self.job.importance_cap
        if cap:
            importance_weights = self._ratio(batch, batch.old_logprobs - batch.sampler_logprobs)
            losses = losses * importance_weights.clamp(max=cap)
        return losses

    def loss(self, batch: MicroBatch) -> Tensor:
        by_rollout = batch.means if self.config.aggregation == "sequence_mean" else batch.sums
        losses = self.token_losses(batch)
        if self.config.entropy_bonus:
            losses = losses - self.config.entropy_bonus * batch.entropy
        return by_rollout(losses).sum()

    def denominator(self, minibatch: Sequence[Sample]) -> float:
        if self.config.aggregation == "token_mean":
            return count_tokens(minibatch)
        rollouts = sum(sample.in_loss for sample in minibatch)
        if self.config.aggregation == "sequence_mean":
            return rollouts
        return rollouts * self.job.generate.max_new_tokens

    def means(self, tallies: Mapping[str, float], trained: Sequence[Sample]) -> dict[str, float]:
        means = super().means(tallies, trained)
        cap = self.job.importance_cap
        if cap and trained:
            means |= self._importance_means(trained, cap)
        return means

    def _importance_means(self, trained: Sequence[Sample], cap: float) -> dict[str, float]:
        """Averages the importance weights of the samples, of which some were in no micro-batch."""
        total = 0.0
        capped = 0.0
        # One at a time, as all would be padded to the longest.
        for sample in trained:
            batch = MicroBatch.without_policy([sample])
            weights = self._ratio(batch, batch.old_logprobs - batch.sampler_logprobs)
            total += batch.sums(weights.clamp(max=cap)).item()
            capped += batch.sums(weights > cap).item()
        tokens = max(1, count_tokens(trained))
        return {"importance_weight": total / tokens, "importance_capped_fraction": capped / tokens}

    def _ratio(self, batch: MicroBatch, log_ratios: Tensor) -> Tensor:
        """Turns log-ratios into ratios: each token's own, or its rollout's on every token."""
        if self.config.ratio != "token":
            by_rollout = batch.means if self.config.ratio == "sequence_mean" else batch.sums
            log_ratios = by_rollout(log_ratios)[:, None].expand_as(log_ratios)
        return log_ratios.clamp(max=MAX_LOG_RATIO).exp()
