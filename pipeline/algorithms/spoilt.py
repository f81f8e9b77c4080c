"""Keeps a step in which a forward pass gave NaN or infinity from the algorithm and the weights.

One such number would spread: to all advantages by whitening, and to later steps by PPO's beta.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rollq.pipeline.algorithms.samples import Sample, widened
from rollq.pipeline.metrics.finite import FORWARD_COLUMNS, is_finite


def leave_out_if_spoilt(rollouts: pa.Table, samples: Sequence[Sample]) -> str | None:
    """Takes all samples out of the loss if a number is not finite, and then returns a warning."""
    finite_by_column = {column: is_finite(rollouts, column) for column in FORWARD_COLUMNS}
    values_are_finite = [np.isfinite(widened(sample, "values")).all() for sample in samples]
    # A replayed step brings the values that it first had, which this pass may not give again.
    finite_by_column["values"] = is_finite(rollouts, "values") & values_are_finite
    columns = [column for column, finite in finite_by_column.items() if not finite.all()]
    if not columns:
        return None
    spoilt = np.flatnonzero(~np.all(list(finite_by_column.values()), axis=0))
    for sample in samples:
        sample.leave_out()
    for index in spoilt:
        _zero_what_is_not_finite(samples[index])
    return (
        f"The update of step {rollouts['step'][0]} was skipped, as {len(spoilt)} of its "
        f"{len(samples)} rollouts had NaN or infinity in {' and '.join(columns)}. If that recurs, "
        "check the GPUs with `rollq doctor`, lower train.learning_rate or set model.dtype=float32."
    )


def _zero_what_is_not_finite(sample: Sample) -> None:
    """Mends a sample for `Algorithm.prepare`, which also reads those that are out of the loss."""
    for name in FORWARD_COLUMNS:
        row = widened(sample, name)
        setattr(sample, name, np.where(np.isfinite(row), row, 0.0))
