"""Puts the metrics of a step or an evaluation into one line."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollq.schemas.metrics import Metrics


def summarise(metrics: "Metrics") -> str:
    """Puts a step's reward, KL, response length and time into one line."""
    parts = [f"reward {number(metrics['reward/mean'])}"]
    if "logprob/response_kl" in metrics:
        parts.append(f"KL {metrics['logprob/response_kl']:5.2f}")
    parts.append(f"length {metrics['generate/response_len_mean']:5.1f}")
    parts.append(f"{metrics['step/seconds']:5.1f} s/step")
    return "  ".join(parts)


def summarise_evaluation(metrics: "Metrics") -> str:
    """Puts an evaluation's reward and pass rates into one line. The metrics include its `step`."""
    parts = [f"at step {metrics['step']}: reward {number(metrics['eval/reward_mean'])}"]
    for name, value in metrics.items():
        pass_at = re.fullmatch(r"eval/pass_at_(?P<tries>\d+)", name)
        if pass_at:
            parts.append(f"pass@{pass_at['tries']} {number(value)}")
    return "  ".join(parts)


def number(value: float | None) -> str:
    """Writes a metric with three decimals, or as "none" if it has no value."""
    return "none" if value is None else f"{value:.3f}"
