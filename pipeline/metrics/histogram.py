"""A histogram of bounded size, which can be merged with others without their values."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from pydantic import BaseModel

# The most values that are counted singly, and the most widths of a bin in the values' range.
MAX_BINS = 48
# A value beyond this is counted as this, so that no range overflows.
LARGEST = 1e300


class Histogram(BaseModel):
    """How often each value occurs, or each bin if there are many different values.

    A bin's width is a power of two and its start is a multiple of that. So a narrower bin lies
    wholly within a wider one, and merging never has to guess.
    """

    low: float
    high: float
    # 0 while each value is counted singly.
    width: float = 0.0
    # By value, or by the start of the bin.
    counts: dict[float, int]

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    @property
    def bin_width(self) -> float:
        """The width that the bins have, or will have once there are too many values."""
        least = max((self.high - self.low) / MAX_BINS, 1 / LARGEST)
        return 2.0 ** math.ceil(math.log2(least))

    def in_bins(self, width: float) -> dict[float, int]:
        """Returns the counts by the start of each bin. The width is `bin_width` or a wider one."""
        counts: Counter[float] = Counter()
        for value, count in self.counts.items():
            counts[value // width * width] += count
        return dict(counts)


def histogram_of(values: Iterable[float]) -> Histogram:
    """Counts one or more values."""
    counts = Counter(min(max(float(value), -LARGEST), LARGEST) for value in values)
    return merged([Histogram(low=min(counts), high=max(counts), counts=counts)])


def merged(histograms: Sequence[Histogram]) -> Histogram:
    """Returns the histogram of all the values that one or more histograms have counted."""
    counts: Counter[float] = Counter()
    for histogram in histograms:
        counts.update(histogram.counts)
    whole = Histogram(
        low=min(histogram.low for histogram in histograms),
        high=max(histogram.high for histogram in histograms),
        counts=counts,
    )
    if len(counts) > MAX_BINS or any(histogram.width for histogram in histograms):
        whole.width = whole.bin_width
        whole.counts = whole.in_bins(whole.width)
    return whole
