"""Puts the metrics of a step or an evaluation into one line."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollq.schemas.metrics import Metrics


def summarise(metrics: "Metrics") -> str:
    length, seconds = metrics["generate/response_len_mean"], metrics["step/seconds"]
    kl = f"  KL {metrics['logprob/response_kl']:5.2f}" if "logprob/response_kl" in metrics else ""
    return (
        f"reward {number(metrics['reward/mean'])}{kl}  length {length:5.1f}  {seconds:5.1f} s/step"
    )


def summarise_evaluation(metrics: "Metrics") -> str:
    passes = "".join(
        f"  pass@{found[1]} {number(value)}"
        for name, value in metrics.items()
        if (found := re.fullmatch(r"eval/pass_at_(\d+)", name))
    )
    return f"at step {metrics['step']}: reward {number(metrics['eval/reward_mean'])}{passes}"


def number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"
