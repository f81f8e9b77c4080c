"""Turns rewards into advantages."""

import statistics
from collections.abc import Sequence

import numpy as np

from rollq.pipeline.algorithms.samples import PerToken, Sample

STD_EPSILON = 1e-4
VARIANCE_EPSILON = 1e-8


def centred(rewards: Sequence[float | None]) -> list[float]:
    """Subtracts the group's mean from each reward. An unscored one is not in it, and gets 0."""
    scored = [reward for reward in rewards if reward is not None]
    # `statistics` is exact, so equal rewards give 0 and not a rounding error to be scaled up.
    mean = statistics.mean(scored) if scored else 0.0
    return [0.0 if reward is None else reward - mean for reward in rewards]


def standardised(rewards: Sequence[float | None]) -> list[float]:
    """Centres a group's rewards, and divides them by their standard deviation."""
    scored = [reward for reward in rewards if reward is not None]
    std = statistics.stdev(scored) if len(scored) > 1 else 0.0
    return [advantage / (std + STD_EPSILON) for advantage in centred(rewards)]


def leave_one_out(rewards: Sequence[float | None]) -> list[float]:
    """Subtracts from each reward the mean of the others, which gives a multiple of `centred`."""
    scored = sum(reward is not None for reward in rewards)
    others = max(1, scored - 1)
    return [advantage * scored / others for advantage in centred(rewards)]


# The values of `algorithm.advantage` that need only one group's rewards.
BY_GROUP = {"standardised": standardised, "centred": centred, "leave_one_out": leave_one_out}


def whiten(samples: Sequence[Sample]) -> None:
    """Scales the advantages of the tokens in the loss to mean 0 and variance 1. Others get 0."""
    rows = [np.broadcast_to(sample.advantage, sample.loss_mask.shape) for sample in samples]
    in_loss = np.concatenate(
        [row[sample.loss_mask] for sample, row in zip(samples, rows, strict=True)]
    )
    varies = len(in_loss) > 1 and in_loss.min() != in_loss.max()
    if not varies:
        # Equal values give exactly 0, and not a rounding error to be scaled up.
        for sample in samples:
            sample.advantage = np.zeros(sample.loss_mask.shape)
        return
    mean = in_loss.mean()
    std = np.sqrt(in_loss.var(ddof=1) + VARIANCE_EPSILON)
    for sample, row in zip(samples, rows, strict=True):
        sample.advantage = np.where(sample.loss_mask, (row - mean) / std, 0.0)


def generalised_advantages(
    rewards: PerToken, values: PerToken, gamma: float, gae_lambda: float
) -> PerToken:
    """Computes GAE over one response, after whose last token the value is 0."""
    next_values = np.append(values[1:], 0.0)
    # Each starts as its token's TD error, and then gains the discounted advantage of the next.
    advantages: PerToken = rewards + gamma * next_values - values
    for position in reversed(range(len(advantages) - 1)):
        advantages[position] += gamma * gae_lambda * advantages[position + 1]
    return advantages
