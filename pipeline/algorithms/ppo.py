"""PPO: advantages from a critic, with the KL penalty in each token's reward."""

import statistics
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollq.pipeline.algorithms.advantages import (
    add_discounted_future,
    td_errors,
    variance_in_place,
    whiten,
)
from rollq.pipeline.algorithms.algorithm import count_tokens, in_loss_mask
from rollq.pipeline.algorithms.clipped import Clipped
from rollq.pipeline.algorithms.micro_batch import MicroBatch
from rollq.pipeline.algorithms.samples import PerToken, Sample, widened
from rollq.pipeline.metrics.statistics import MAX_LOG_RATIO
from rollq.schemas.job import Job
from rollq.schemas.metrics import Metrics
from rollq.schemas.sections.algorithms.ppo import PpoConfig
from rollq.schemas.token_columns import joined

# Beta adapts as if the KL missed its target by at most this share.
MAX_KL_ERROR = 0.2
# Returns that vary less than this leave the critic nothing to explain.
MIN_RETURN_VARIANCE = 1e-12


class Ppo(Clipped):
    """PPO, whose loss trains the policy and the critic's value head together."""

    config: PpoConfig

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.state["beta_factor"] = 1.0
        self.logged += ["policy_loss", "value_loss", "value_clip_ratio", "approx_kl"]

    def prepare(self, samples: Sequence[Sample]) -> Metrics:
        config = self.config
        beta = config.beta * self.state["beta_factor"] if config.target_kl else config.beta
        for sample in samples:
            if sample.reward is None:
                sample.leave_out()
        trained = [sample for sample in samples if sample.in_loss]
        if trained:
            self._set_advantages_and_returns(trained, beta)
        # Before whitening, while the advantages still are the critic's errors.
        explained_variance = _explained_variance(trained)
        for sample in trained:
            # The loss takes them in float32, which is half the memory.
            sample.returns = np.asarray(sample.returns, dtype=np.float32)
        if config.whiten:
            whiten(samples)
        if config.target_kl and trained:
            self._adapt_beta(trained, config.target_kl)
        return {"update/beta": beta, "update/explained_variance": explained_variance}

    def token_losses(self, batch: MicroBatch) -> Tensor:
        value_losses, value_clipped = self._value_losses(batch)
        policy_losses = super().token_losses(batch)
        log_ratio = (batch.logprobs - batch.old_logprobs).clamp(max=MAX_LOG_RATIO)
        batch.log_token_mean("policy_loss", policy_losses)
        batch.log_token_mean("value_loss", value_losses)
        batch.log_token_mean("value_clip_ratio", value_clipped)
        batch.log_token_mean("approx_kl", log_ratio.expm1() - log_ratio)
        return policy_losses + self.config.value_weight * value_losses

    def _set_advantages_and_returns(self, samples: Sequence[Sample], beta: float) -> None:
        """Runs GAE over the samples' tokens in the loss. The others get the advantage 0."""
        lengths = [count_tokens([sample]) for sample in samples]
        in_loss = joined((self._td_errors(sample, beta) for sample in samples), sum(lengths))
        add_discounted_future(in_loss, lengths, self.config.gamma * self.config.gae_lambda)
        for sample, row in zip(samples, np.split(in_loss, np.cumsum(lengths)[:-1]), strict=True):
            advantages = np.zeros(len(sample.loss_mask))
            advantages[sample.loss_mask] = row
            sample.advantage = advantages
            sample.returns = advantages + widened(sample, "values")

    def _td_errors(self, sample: Sample, beta: float) -> PerToken:
        """Returns the TD error of each of a sample's tokens in the loss."""
        mask = sample.loss_mask
        # Every token pays its KL penalty, and the last one also earns the rollout's reward.
        rewards = -beta * sample.log_ratios[mask]
        rewards[-1] += sample.reward
        return td_errors(rewards, widened(sample, "values")[mask], self.config.gamma)

    def _adapt_beta(self, trained: Sequence[Sample], target_kl: float) -> None:
        """Raises the next step's beta if the responses' KL is above the target, else lowers it."""
        mean_kl = statistics.fmean([float(sample.log_ratios.sum()) for sample in trained])
        error = float(np.clip(mean_kl / target_kl - 1, -MAX_KL_ERROR, MAX_KL_ERROR))
        share_of_horizon = min(1, len(trained) / self.config.kl_horizon)
        self.state["beta_factor"] *= 1 + error * share_of_horizon

    def _value_losses(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Returns the critic's loss on each token, and whether clipping took its gradient away."""
        assert batch.values is not None
        returns = batch.padded(widened(sample, "returns") for sample in batch.samples)
        old_values = batch.padded(widened(sample, "values") for sample in batch.samples)
        reach = self.config.value_clip or torch.inf
        bounded = batch.values.detach().clamp(old_values - reach, old_values + reach)
        # Of the value and the bounded value, the one further from the return counts.
        clipped = (bounded - returns).abs() > (batch.values - returns).abs()
        errors = torch.where(clipped, bounded, batch.values) - returns
        return errors.square() / 2, clipped


def _explained_variance(samples: Sequence[Sample]) -> float | None:
    """Returns the share of the returns' variance that the critic predicted, if they vary."""
    if not samples:
        return None
    variance = variance_in_place(in_loss_mask(samples, lambda sample: sample.returns))
    unexplained = variance_in_place(in_loss_mask(samples, lambda sample: sample.advantage))
    return 1 - unexplained / variance if variance > MIN_RETURN_VARIANCE else None
