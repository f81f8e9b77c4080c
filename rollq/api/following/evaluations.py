"""Lays out an evaluation's metrics for reading, each beside its confidence interval."""

from rollq.api.summaries import number
from rollq.schemas.metrics import Metrics


def evaluation_table(metrics: Metrics) -> list[tuple[str, str, str]]:
    """Returns a row of text for each metric: its name, its value, and any interval."""
    ends = {f"{name}_{end}" for name in metrics for end in ("low", "high")}
    rows = []
    for name, value in metrics.items():
        if name != "step" and name not in ends:
            low, high = metrics.get(f"{name}_low"), metrics.get(f"{name}_high")
            interval = "" if low is None else f"{number(low)} to {number(high)}"
            rows.append((name, number(value), interval))
    return rows
