"""Turns rewards into advantages."""

import statistics
from collections.abc import Sequence

import numpy as np

from rollq.pipeline.algorithms.algorithm import in_loss_mask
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
    in_loss = in_loss_mask(samples, lambda sample: sample.advantage)
    varies = len(in_loss) > 1 and in_loss.min() != in_loss.max()
    if not varies:
        # Equal values give exactly 0, and not a rounding error to be scaled up.
        for sample in samples:
            sample.advantage = np.zeros(sample.loss_mask.shape)
        return
    mean = in_loss.mean()
    std = np.sqrt(variance_in_place(in_loss, ddof=1) + VARIANCE_EPSILON)
    for sample in samples:
        sample.advantage = np.where(sample.loss_mask, (sample.advantage - mean) / std, 0.0)


def variance_in_place(values: PerToken, ddof: int = 0) -> float:
    """Computes what `np.var` does, but overwrites the values instead of copying them."""
    values -= values.mean()
    values *= values
    return float(values.sum() / (len(values) - ddof))


def td_errors(rewards: PerToken, values: PerToken, gamma: float) -> PerToken:
    """Computes the critic's error at each token of a response, after whose last the value is 0."""
    next_values = np.append(values[1:], 0.0)
    errors: PerToken = rewards + gamma * next_values - values
    return errors


def add_discounted_future(values: PerToken, lengths: Sequence[int], discount: float) -> None:
    """Adds to each value the discounted later ones of its response, which makes TD errors GAE.

    The responses lie end to end. Each round moves one token back in all of them at once.
    """
    ends = np.cumsum(lengths)
    longest_first = np.argsort(lengths)[::-1]
    positions = ends[longest_first] - 1
    remaining = np.asarray(lengths)[longest_first]
    for tokens_back in range(1, max(lengths, default=0)):
        if remaining[len(positions) - 1] <= tokens_back:
            positions = positions[: np.count_nonzero(remaining > tokens_back)]
        later = values[positions]
        positions -= 1
        values[positions] += discount * later
