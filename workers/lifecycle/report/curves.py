"""Lays out the learning curves, with training and evaluation in the same pictures."""

import re
from typing import NamedTuple

from rollq.pipeline.metrics.histogram import LARGEST
from rollq.workers.lifecycle.report.history import History, Period
from rollq.workers.lifecycle.report.plot import Axis, Plot

# Each picture's title, the label of its values, and its metrics. One with none is left out.
CHARTS = (
    ("Reward", "mean reward", r"reward/mean|eval(_[^/]+)?/reward_mean"),
    ("Passes on held-out prompts", "pass@k", r"eval/pass_at_\d+"),
    ("Each reward", "mean score", r"(reward|eval)/[^/]+/mean"),
    ("KL from the teacher", "nats per token", r"(logprob|eval(_[^/]+)?)/teacher_kl"),
    ("Loss", "loss", r"update/loss|eval(_[^/]+)?/loss"),
    ("Response length", "tokens", r"generate/response_len_(mean|p5|p95)|eval/response_len_mean"),
    ("Turns", "mean turns", r"(episode|eval)/turns_mean"),
    ("Responses cut off", "share of responses", r"(generate|eval)/truncated_fraction"),
    ("Groups with equal rewards", "share of groups", r"reward/zero_std_fraction"),
    ("Entropy", "nats per token", r"logprob/entropy"),
    ("KL from the reference model", "nats per token", r"logprob/kl"),
    ("Gradient norm", "norm before clipping", r"update/grad_norm"),
)
# There are this many colours. Further lines get another picture.
MAX_LINES = 8
# A line with more points than this has no dots.
MAX_DOTS = 40


class Line(NamedTuple):
    metric: str
    points: list[tuple[float, float]]
    has_dots: bool
    # A step with the ends of the confidence interval there.
    intervals: list[tuple[float, float, float]]


class Chart(NamedTuple):
    title: str
    plot: Plot
    lines: list[Line]


def charts(history: History, *, has_several_rewards: bool) -> list[Chart]:
    """Lays out each picture for which the job has metrics."""
    steps = history.steps.periods
    evaluations = history.evaluations.periods
    if not steps:
        return []
    ends = [end for period in (*steps, *evaluations) for end in (period.first, period.last)]
    margin = 0.02 * (max(ends) - min(ends))
    across = Axis("step", min(ends) - margin, max(ends) + margin, is_of_integers=True)
    laid_out = []
    for title, label, pattern in CHARTS:
        if title == "Each reward" and not has_several_rewards:
            continue
        lines = [*_lines(steps, pattern), *_lines(evaluations, pattern, is_evaluation=True)]
        for start in range(0, len(lines), MAX_LINES):
            some = lines[start : start + MAX_LINES]
            laid_out.append(Chart(title, Plot(across, _axis_for(some, label)), some))
    return laid_out


def _lines(periods: list[Period], pattern: str, *, is_evaluation: bool = False) -> list[Line]:
    metrics = dict.fromkeys(metric for period in periods for metric in period.sums)
    lines = []
    for metric in filter(re.compile(pattern).fullmatch, metrics):
        points = _means(periods, metric)
        lows = _means(periods, f"{metric}_low")
        highs = _means(periods, f"{metric}_high")
        has_dots = len(points) <= (MAX_DOTS if is_evaluation else 1)
        intervals = [(step, lows[step], highs[step]) for step in lows if step in highs]
        lines.append(Line(metric, list(points.items()), has_dots, intervals if has_dots else []))
    return [line for line in lines if line.points]


def _means(periods: list[Period], metric: str) -> dict[float, float]:
    """Returns a metric's values by step, without any that no axis could reach."""
    means = {period.middle: period.mean(metric) for period in periods}
    return {step: mean for step, mean in means.items() if mean is not None and abs(mean) < LARGEST}


def _axis_for(lines: list[Line], label: str) -> Axis:
    values = [value for line in lines for _, value in line.points]
    values += [end for line in lines for _, *ends in line.intervals for end in ends]
    margin = 0.05 * (max(values) - min(values))
    return Axis(label, min(values) - margin, max(values) + margin)
