"""Lays out how a length or the reward is distributed: over all rollouts, and step by step."""

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

from rollq.pipeline.metrics.histogram import MAX_BINS, Histogram
from rollq.workers.lifecycle.report.history import Period, joined, joined_by
from rollq.workers.lifecycle.report.plot import Axis, Box, Plot, number

# The most columns in the picture of the steps, and how many shades its cells have.
MAX_COLUMNS = 50
SHADES = 12
# The bar of a single value is at most this share of the values' range wide.
WIDEST_BAR = 0.1


class Subject(NamedTuple):
    """What a distribution is of."""

    title: str
    label: str
    # The metric that is its mean.
    mean: str
    is_of_integers: bool


# By the name of the histogram, in the order shown.
SUBJECTS = {
    "response_length": Subject(
        "Response length", "response length (tokens)", "generate/response_len_mean", True
    ),
    "reward": Subject("Reward", "reward", "reward/mean", False),
    "prompt_length": Subject(
        "Prompt length", "prompt length (tokens)", "generate/prompt_len_mean", True
    ),
}


class Bars(NamedTuple):
    """A histogram's picture. Each bar has the words that a pointer on it shows."""

    plot: Plot
    bars: list[tuple[Box, str]]


class Shading(NamedTuple):
    """A histogram for each step, as a column whose cells are darker for more of its rollouts."""

    plot: Plot
    # By opacity.
    cells: dict[float, list[Box]]
    means: list[tuple[float, float]]


class Distribution(NamedTuple):
    name: str
    title: str
    histogram: Histogram
    whole: Bars
    # None if there is only one step.
    by_step: Shading | None


class _Bins:
    """The bins in which a histogram is drawn, and any that counts some of its values."""

    def __init__(self, whole: Histogram, *, is_of_integers: bool) -> None:
        values = sorted(whole.counts)
        span = whole.high - whole.low
        gap = min((after - before for before, after in itertools.pairwise(values)), default=1.0)
        self._is_of_integers = is_of_integers
        # Whether each value has a bar of its own, of which it is the middle.
        self._is_exact = not whole.width and gap >= span / MAX_BINS
        if not self._is_exact:
            self._width = whole.bin_width
        elif is_of_integers:
            self._width = 1.0
        else:
            self._width = min(gap, WIDEST_BAR * (span or 1))

    def counts(self, histogram: Histogram) -> dict[float, int]:
        return histogram.counts if self._is_exact else histogram.in_bins(self._width)

    def edges(self, start: float) -> tuple[float, float]:
        """Returns where a bin's bar begins and ends."""
        before = self._width / 2 if self._is_exact else 0.5 * self._is_of_integers
        return start - before, start - before + self._width

    def describe(self, start: float) -> str:
        if self._is_exact:
            return number(start)
        if self._is_of_integers:
            return f"{number(start)} to {number(start + self._width - 1)}"
        return f"{number(start)} to under {number(start + self._width)}"


def distributions(periods: list[Period]) -> list[Distribution]:
    """Lays out each distribution that these periods have."""
    if not periods:
        return []
    columns = joined_by(periods, math.ceil(len(periods) / MAX_COLUMNS))
    histograms = joined(columns).histograms
    return [_of(name, histograms[name], columns) for name in SUBJECTS if name in histograms]


def _of(name: str, whole: Histogram, columns: list[Period]) -> Distribution:
    subject = SUBJECTS[name]
    bins = _Bins(whole, is_of_integers=subject.is_of_integers)
    counts = bins.counts(whole)
    low = bins.edges(min(counts))[0]
    high = bins.edges(max(counts))[1]
    # A lone bar would fill the picture.
    margin = (high - low) * (3 if len(counts) == 1 else 0.02)
    values = Axis(subject.label, low - margin, high + margin, subject.is_of_integers)

    plot = Plot(values, Axis("rollouts", 0, 1.05 * max(counts.values()), is_of_integers=True))
    bars = [
        (plot.box(*bins.edges(start), 0, count), f"{bins.describe(start)}: {_rollouts(count)}")
        for start, count in sorted(counts.items())
    ]
    by_step = _shading(name, columns, bins, values) if len(columns) > 1 else None
    return Distribution(name, subject.title, whole, Bars(plot, bars), by_step)


def _rollouts(count: int) -> str:
    return "1 rollout" if count == 1 else f"{count:,} rollouts"


def _shading(name: str, columns: list[Period], bins: _Bins, values: Axis) -> Shading:
    steps = Axis("step", columns[0].first - 0.5, columns[-1].last + 0.5, is_of_integers=True)
    plot = Plot(steps, values)
    shares = []
    for column in columns:
        if name not in column.histograms:
            continue  # None of its rollouts was scored.
        histogram = column.histograms[name]
        total = histogram.total
        for start, count in bins.counts(histogram).items():
            cell = plot.box(column.first - 0.5, column.last + 0.5, *bins.edges(start))
            shares.append((cell, count / total))
    largest = max(share for _, share in shares)
    cells = defaultdict(list)
    for cell, share in shares:
        # By the root, so that a thin tail shows beside a peak.
        shade = math.ceil(SHADES * math.sqrt(share / largest))
        cells[round(shade / SHADES, 2)].append(cell)
    means = [(column.middle, column.mean(SUBJECTS[name].mean)) for column in columns]
    return Shading(plot, dict(cells), [(step, mean) for step, mean in means if mean is not None])
