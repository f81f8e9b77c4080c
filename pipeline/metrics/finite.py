"""Finds the numbers that are NaN or infinite, in rollouts and in metrics."""

import math
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rollq.schemas.metrics import Metrics
from rollq.schemas.token_columns import arrays_of

# The columns that forward passes give before the update.
FORWARD_COLUMNS = ("logprobs", "sampler_logprobs", "ref_logprobs", "teacher_logprobs", "entropy")

NONE_FINITE = (
    "none of a batch's log-probs is finite. Check the GPU with `rollq doctor`, or lower "
    "train.learning_rate."
)


def is_finite(rollouts: pa.Table, column: str) -> NDArray[np.bool_]:
    """Returns for each rollout whether all its values in a column are finite, or it has none."""
    if column not in rollouts.column_names:
        return np.ones(len(rollouts), dtype=bool)
    return np.array([np.isfinite(row).all() for row in arrays_of(rollouts[column])], dtype=bool)


def check_some_are_finite(logprobs: Iterable[NDArray[np.float32]]) -> None:
    """Raises if none of a batch's log-probs is finite.

    A few only cost their step's update. A worker that gives nothing else would cost them all.
    """
    if not any(np.isfinite(row).any() for row in logprobs):
        # It is no RollqError, as another attempt may well succeed.
        raise FloatingPointError(NONE_FINITE)


def only_finite(metrics: Metrics) -> Metrics:
    """Returns the metrics with None for each NaN or infinity, neither of which JSON can hold."""
    return {
        name: value if value is not None and math.isfinite(value) else None
        for name, value in metrics.items()
    }
