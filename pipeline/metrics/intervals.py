"""Confidence intervals for the means of an evaluation."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

# The chance on each side of a 95% interval.
TAIL = 0.025
# Equal values have no more variance than this, from rounding.
ROUNDING_VARIANCE = 1e-18


def interval(
    totals: Sequence[float], counts: Sequence[int], *, is_share: bool
) -> tuple[float, float] | tuple[None, None]:
    """Returns the interval of a mean, from each prompt's sum and number of values.

    Prompts are what is drawn at random: the responses to one are alike, and count for less than
    as many prompts. A share, whose values are from 0 to 1, gets Korn and Graubard's interval,
    which holds for rare passes too, and is not empty when there is none.
    """
    from scipy.special import stdtrit

    prompts = len(totals)
    if prompts < 2:
        return None, None
    count = sum(counts)
    mean = math.fsum(totals) / count
    residuals = np.asarray(totals) - mean * np.asarray(counts)
    variance = prompts / (prompts - 1) * float(np.square(residuals).sum()) / count**2
    quantile = float(stdtrit(prompts - 1, 1 - TAIL))
    if not is_share:
        margin = quantile * math.sqrt(variance)
        return mean - margin, mean + margin
    if variance < ROUNDING_VARIANCE:
        return _clopper_pearson(mean, prompts)
    # So many independent passes and failures would give the mean this variance.
    trials = mean * (1 - mean) / variance
    # Fewer count, as the variance itself is an estimate.
    return _clopper_pearson(mean, trials * (NormalDist().inv_cdf(1 - TAIL) / quantile) ** 2)


def _clopper_pearson(share: float, trials: float) -> tuple[float, float]:
    from scipy.special import betaincinv

    passes = share * trials
    failures = trials - passes
    low = float(betaincinv(passes, failures + 1, TAIL)) if passes else 0.0
    high = float(betaincinv(passes + 1, failures, 1 - TAIL)) if failures else 1.0
    return low, high
