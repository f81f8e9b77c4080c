"""Draws which worker was on which unit, and when."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from rollq.workers.plan.units import Span, Unit

COLOURS = {
    "generate": "#0072b2",
    "reward": "#e69f00",
    "logprob": "#009e73",
    "update": "#d55e00",
    "version": "#cc79a7",
    "checkpoint": "#555555",
}
# A bar gets its step's number if it is this share of the picture's width.
LABELLED_WIDTH = 0.012


def draw_timeline(spans: Sequence[Span]) -> Image.Image:
    """Draws a row for each worker, with a bar for each unit that it ran."""
    workers = list(dict.fromkeys(span.worker for span in spans))
    start = min(span.start for span in spans)
    duration = max(span.end for span in spans) - start
    figure = Figure(figsize=(12, 1.4 + 0.45 * len(workers)), dpi=100, layout="constrained")
    axes = figure.subplots()
    for row, worker in enumerate(workers):
        own_spans = [span for span in spans if span.worker == worker]
        _draw_row(axes, row, own_spans, start, duration)
    axes.set_yticks(range(len(workers)), workers, parse_math=False)
    axes.set_ylim(len(workers) - 0.5, -0.5)
    axes.set_xlabel("seconds. A bar shows its step, after an e for an evaluation.")
    axes.spines[["top", "right"]].set_visible(False)
    patches = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=patches, loc="outside upper center", ncols=len(patches), frameon=False)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    pixels = np.asarray(canvas.buffer_rgba())  # type: ignore[no-untyped-call]
    return Image.fromarray(pixels).convert("RGB")


def _draw_row(axes: Axes, row: int, spans: Sequence[Span], start: float, duration: float) -> None:
    """Draws one worker's bars, in a picture that covers `duration` seconds from `start`."""
    for activity, colour in COLOURS.items():
        matching = [span for span in spans if _activity(span.unit) == activity]
        # A version is written beside other units, so it has a thin lane of its own.
        is_version = activity == "version"
        lane = (row + 0.25, 0.15) if is_version else (row - 0.4, 0.6)
        bars = [(span.start - start, span.end - span.start) for span in matching]
        axes.broken_barh(bars, lane, facecolor=colour, edgecolor=colour, linewidth=0.5)
        if is_version:
            continue
        for span, (left, width) in zip(matching, bars, strict=True):
            if width > LABELLED_WIDTH * duration:
                label = _label(span.unit)
                axes.text(left + width / 2, row - 0.1, label, c="w", ha="center", va="center")


def _activity(unit: Unit) -> str:
    """Says what the legend calls a unit: its stage, unless it writes a version or a checkpoint."""
    return unit.kind if unit.kind in COLOURS else unit.stage


def _label(unit: Unit) -> str:
    return f"e{unit.step}" if unit.kind == "eval" else str(unit.step)
