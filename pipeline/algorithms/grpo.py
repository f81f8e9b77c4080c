"""The GRPO family: advantages from rewards alone, with no critic."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from rollq.pipeline.algorithms.advantages import BY_GROUP, standardised, whiten
from rollq.pipeline.algorithms.clipped import Clipped
from rollq.pipeline.algorithms.micro_batch import MicroBatch
from rollq.pipeline.algorithms.samples import Sample, by_group, widened
from rollq.pipeline.metrics.statistics import MAX_LOG_RATIO
from rollq.schemas.metrics import Metrics
from rollq.schemas.sections.algorithms.grpo import FamilyConfig


class Grpo(Clipped):
    """GRPO and its relatives, which differ only in their settings.

    A subclass may override `advantages` to compare a group's rewards in another way, or
    `token_losses` to change the loss.
    """

    config: FamilyConfig

    def advantages(self, rewards: Sequence[float | None]) -> Sequence[float]:
        """Turns the rewards of one group into an advantage for each rollout.

        A filtered rollout's reward is among them, and an unscored one's is None.
        """
        return BY_GROUP[self.config.advantage](rewards)

    def prepare(self, samples: Sequence[Sample]) -> Metrics:
        beta = self.config.beta if self.config.kl_in == "reward" else 0.0
        if self.config.advantage == "whitened":
            _set_whitened_returns(samples, beta)
            return {}
        if self.config.normalise_each_reward:
            self._set_advantages_by_reward(samples)
            return {}
        for group in by_group(samples):
            rewards = [_reward_less_kl(sample, beta) for sample in group]
            for sample, advantage in zip(group, self.advantages(rewards), strict=True):
                sample.advantage = advantage
        return {}

    def examples(self, minibatch: Sequence[Sample]) -> list[list[Sample]]:
        """Returns the samples to run, without those that are known to have no gradient."""
        # These terms have a gradient where the advantage is 0, and so may a subclass's loss.
        if self._kl_weight or self.config.entropy_bonus or type(self) is not Grpo:
            return super().examples(minibatch)
        return super().examples([sample for sample in minibatch if np.any(sample.advantage)])

    def token_losses(self, batch: MicroBatch) -> Tensor:
        """Returns each token's clipped loss, plus its KL penalty if that goes in the loss."""
        losses = super().token_losses(batch)
        if self._kl_weight:
            log_ratio = (batch.ref_logprobs - batch.logprobs).clamp(max=MAX_LOG_RATIO)
            kl = log_ratio.expm1() - log_ratio
            losses = losses + self._kl_weight * kl
        return losses

    def _set_advantages_by_reward(self, samples: Sequence[Sample]) -> None:
        """Adds up each reward's own advantages by weight, and standardises the sums (GDPO)."""
        scored = [sample for sample in samples if sample.reward is not None]
        groups = by_group(scored)
        sums = [total for group in groups for total in self._weighted_advantages(group)]
        in_order = [sample for group in groups for sample in group]
        for sample, advantage in zip(in_order, standardised(sums), strict=True):
            sample.advantage = advantage

    def _weighted_advantages(self, group: Sequence[Sample]) -> list[float]:
        """Returns for each rollout of a group the weighted sum of its rewards' advantages."""
        totals = np.zeros(len(group))
        for name, reward in zip(self.job.reward_names, self.job.rewards, strict=True):
            scores = [sample.scores[name] for sample in group]
            totals += reward.weight * np.array(self.advantages(scores))
        if self.config.overlong_buffer:
            penalties = [-sample.length_penalty for sample in group]
            totals += self.config.overlong_penalty * np.array(self.advantages(penalties))
        return list(totals.tolist())

    @property
    def _kl_weight(self) -> float:
        return self.config.beta if self.config.kl_in == "loss" else 0.0


def _reward_less_kl(sample: Sample, beta: float) -> float | None:
    """Returns a rollout's reward, less `beta` times its whole response's KL from the reference."""
    if not beta or sample.reward is None:
        return sample.reward
    log_ratios = widened(sample, "logprobs") - widened(sample, "ref_logprobs")
    kl = float(log_ratios[sample.action_mask].sum())
    return sample.reward - beta * kl


def _set_whitened_returns(samples: Sequence[Sample], beta: float) -> None:
    """Sets each token's advantage to its return, whitened over the step, as REINFORCE++ does."""
    for sample in samples:
        if sample.reward is None:
            sample.leave_out()
        else:
            kl_to_come = sample.log_ratios[::-1].cumsum()[::-1]
            sample.advantage = sample.reward - beta * kl_to_come
    whiten(samples)
