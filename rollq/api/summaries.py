"""Puts the metrics of a step or an evaluation into one line."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollq.schemas.metrics import Metrics

# The metrics that a line starts with, each with its label.
OF_A_STEP = {"reward/mean": "reward", "logprob/teacher_kl": "teacher KL"}
OF_AN_EVALUATION = {"reward_mean": "reward", "loss": "loss", "teacher_kl": "teacher KL"}


def summarise(metrics: "Metrics") -> str:
    """Puts a step's reward or loss, its KL, response length and time into one line."""
    labels = {name: label for name, label in OF_A_STEP.items() if name in metrics}
    labels = labels or {"update/loss": "loss"}
    parts = [f"{label} {number(metrics[name])}" for name, label in labels.items()]
    if metrics.get("logprob/response_kl") is not None:
        parts.append(f"KL {metrics['logprob/response_kl']:5.2f}")
    parts.append(f"length {metrics['generate/response_len_mean']:5.1f}")
    parts.append(f"{metrics['step/seconds']:5.1f} s/step")
    return "  ".join(parts)


def summarise_evaluation(metrics: "Metrics") -> str:
    """Puts an evaluation's results into one line. The metrics include its `step`."""
    names = [name for name in OF_AN_EVALUATION if f"eval/{name}" in metrics]
    parts = [f"{OF_AN_EVALUATION[name]} {number(metrics[f'eval/{name}'])}" for name in names]
    for name, value in metrics.items():
        pass_at = re.fullmatch(r"eval/pass_at_(?P<tries>\d+)", name)
        if pass_at:
            parts.append(f"pass@{pass_at['tries']} {number(value)}")
    by_set = []
    for name, value in metrics.items():
        of_set = re.fullmatch(rf"eval_(?P<set>[^/]+)/{names[0]}", name)
        if of_set:
            by_set.append(f"{of_set['set']} {number(value)}")
    if by_set:
        parts[0] += f" ({', '.join(by_set)})"
    return f"at step {metrics['step']}: {'  '.join(parts)}"


def number(value: float | None) -> str:
    """Writes a metric with three decimals, or as "none" if it has no value."""
    return "none" if value is None else f"{value:.3f}"
