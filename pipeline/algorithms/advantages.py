"""Ways from rewards to advantages."""

import statistics
from collections.abc import Sequence

import numpy as np

from rollq.pipeline.algorithms.samples import PerToken, Sample

STD_EPSILON = 1e-4


def centred(rewards: Sequence[float | None]) -> list[float]:
    """Each reward less the group's mean. An unscored rollout gets 0 and is not in the mean."""
    scored = [reward for reward in rewards if reward is not None]
    # `statistics` is exact, so equal rewards give 0 and not a rounding error to be scaled up.
    mean = statistics.mean(scored) if scored else 0.0
    return [0.0 if reward is None else reward - mean for reward in rewards]


def standardised(rewards: Sequence[float | None]) -> list[float]:
    scored = [reward for reward in rewards if reward is not None]
    std = statistics.stdev(scored) if len(scored) > 1 else 0.0
    return [advantage / (std + STD_EPSILON) for advantage in centred(rewards)]


def leave_one_out(rewards: Sequence[float | None]) -> list[float]:
    """Each reward less the mean of the others, which is a multiple of the centred one."""
    scored = sum(reward is not None for reward in rewards)
    return [advantage * scored / max(1, scored - 1) for advantage in centred(rewards)]


BY_GROUP = {"standardised": standardised, "centred": centred, "leave_one_out": leave_one_out}


def whiten(samples: Sequence[Sample]) -> None:
    """Gives the advantages of the tokens in the loss mean 0 and variance 1, and the others 0."""
    rows = [np.broadcast_to(sample.advantage, sample.loss_mask.shape) for sample in samples]
    values = np.concatenate([row[s.loss_mask] for s, row in zip(samples, rows, strict=True)])
    # Equal values give exactly 0, and not a rounding error to be scaled up.
    varies = len(values) > 1 and values.min() != values.max()
    mean, std = (values.mean(), np.sqrt(values.var(ddof=1) + 1e-8)) if varies else (0.0, 1.0)
    for sample, row in zip(samples, rows, strict=True):
        sample.advantage = np.where(sample.loss_mask & varies, (row - mean) / std, 0.0)


def generalised_advantages(
    rewards: PerToken, values: PerToken, gamma: float, gae_lambda: float
) -> PerToken:
    """GAE over one response, after whose last token the value is 0."""
    advantages: PerToken = rewards + gamma * np.append(values[1:], 0.0) - values
    for token in reversed(range(len(advantages) - 1)):
        advantages[token] += gamma * gae_lambda * advantages[token + 1]
    return advantages
