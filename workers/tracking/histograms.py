"""Draws the histograms that MLflow shows beside the charts."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from PIL import Image

MAX_BINS = 25


def bin_edges(values: Sequence[float]) -> NDArray[np.float64]:
    """Chooses bins that cover all values, even if there are none or all are equal."""
    low = min(values, default=0)
    high = max(values, default=0)
    if _are_integers(values):
        # Every bin spans the same number of whole values, or the bars would show a false comb.
        width = math.ceil((high - low + 1) / MAX_BINS)
        return np.arange(low - 0.5 - width, high + 2 * width, width, dtype=np.float64)
    margin = max(0.5, abs(high) / 2) if math.isclose(low, high) else 0.0
    return np.linspace(low - margin, high + margin, MAX_BINS + 1)


def draw_histogram(values: Sequence[float], label: str) -> Image.Image:
    # Small with large labels, as MLflow shows a square thumbnail and cuts off its lowest third.
    figure = Figure(figsize=(4, 4), dpi=100)
    axes = figure.add_axes((0.16, 0.44, 0.79, 0.46))
    counts, edges = np.histogram(values, bin_edges(values))
    axes.stairs(counts, edges, fill=True, color="#2272b4")
    axes.set_title(f"{label} (n = {len(values)})", fontsize=17)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=_are_integers(values)))
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.tick_params(labelsize=16)
    axes.spines[["top", "right"]].set_visible(False)
    return as_image(figure)


def as_image(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    pixels = np.asarray(canvas.buffer_rgba())  # type: ignore[no-untyped-call]
    return Image.fromarray(pixels).convert("RGB")


def _are_integers(values: Sequence[float]) -> bool:
    return all(isinstance(value, int) for value in values)
