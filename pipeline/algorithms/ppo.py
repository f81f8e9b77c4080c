"""PPO: advantages from a critic, with the KL penalty in each token's reward."""

import statistics
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollq.pipeline.algorithms.advantages import generalised_advantages, whiten
from rollq.pipeline.algorithms.clipped import Clipped
from rollq.pipeline.algorithms.micro_batch import MicroBatch
from rollq.pipeline.algorithms.samples import Sample
from rollq.pipeline.metrics.statistics import MAX_LOG_RATIO
from rollq.schemas.job import Job
from rollq.schemas.metrics import Metrics
from rollq.schemas.sections.algorithms import PpoConfig

MAX_KL_ERROR = 0.2


class Ppo(Clipped):
    config: PpoConfig

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.state["beta_factor"] = 1.0
        self.logged += ["policy_loss", "value_loss", "value_clip_ratio", "approx_kl"]

    def prepare(self, samples: Sequence[Sample]) -> Metrics:
        config = self.config
        beta = config.beta * (self.state["beta_factor"] if config.target_kl else 1)
        returns, errors, kls = [], [], []
        for sample in samples:
            if sample.reward is None or not sample.in_loss:
                sample.leave_out()
                continue
            mask = sample.loss_mask
            rewards = -beta * sample.log_ratios[mask]
            rewards[-1] += sample.reward
            sample.advantage = np.zeros(len(mask))
            sample.advantage[mask] = advantages = generalised_advantages(
                rewards, np.asarray(sample.values)[mask], config.gamma, config.gae_lambda
            )
            sample.returns = sample.advantage + sample.values
            returns.append(np.asarray(sample.returns)[mask])
            errors.append(advantages)
            kls.append(float(sample.log_ratios.sum()))
        if config.whiten:
            whiten(samples)
        if config.target_kl and kls:
            error = np.clip(
                statistics.fmean(kls) / config.target_kl - 1, -MAX_KL_ERROR, MAX_KL_ERROR
            )
            self.state["beta_factor"] *= 1 + float(error) * min(1, len(kls) / config.kl_horizon)
        variance = np.concatenate(returns).var() if kls else 0.0
        explained = float(1 - np.concatenate(errors).var() / variance) if variance > 1e-12 else None
        return {"update/beta": beta, "update/explained_variance": explained}

    def token_losses(self, batch: MicroBatch) -> Tensor:
        assert batch.values is not None
        returns = batch.padded(sample.returns for sample in batch.samples)
        old_values = batch.padded(sample.values for sample in batch.samples)
        reach = self.config.value_clip or torch.inf
        bounded = batch.values.detach().clamp(old_values - reach, old_values + reach)
        clipped = (bounded - returns).abs() > (batch.values - returns).abs()
        value_losses = (torch.where(clipped, bounded, batch.values) - returns).square() / 2
        policy_losses = super().token_losses(batch)
        log_ratio = (batch.logprobs - batch.old_logprobs).clamp(max=MAX_LOG_RATIO)
        batch.log_token_mean("policy_loss", policy_losses)
        batch.log_token_mean("value_loss", value_losses)
        batch.log_token_mean("value_clip_ratio", clipped)
        batch.log_token_mean("approx_kl", log_ratio.expm1() - log_ratio)
        return policy_losses + self.config.value_weight * value_losses
