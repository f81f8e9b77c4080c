"""Draws which worker was on which unit, and when."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from rollq.workers.plan.state import Span, Unit
from rollq.workers.tracking.histograms import as_image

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
    workers = list(dict.fromkeys(span.worker for span in spans))
    first, last = min(span.start for span in spans), max(span.end for span in spans)
    figure = Figure(figsize=(12, 1.4 + 0.45 * len(workers)), dpi=100, layout="constrained")
    axes = figure.subplots()
    for row, worker in enumerate(workers):
        for name, colour in COLOURS.items():
            own = [span for span in spans if (span.worker, _name(span.unit)) == (worker, name)]
            # A version is written beside other units, so it has a lane of its own.
            lane = (row + 0.25, 0.15) if name == "version" else (row - 0.4, 0.6)
            bars = [(span.start - first, span.end - span.start) for span in own]
            axes.broken_barh(bars, lane, facecolor=colour, edgecolor=colour, linewidth=0.5)
            for span, (start, width) in zip(own, bars, strict=True):
                if name != "version" and width > LABELLED_WIDTH * (last - first):
                    label = f"{'e' * (span.unit.kind == 'eval')}{span.unit.step}"
                    axes.text(start + width / 2, row - 0.1, label, c="w", ha="center", va="center")
    axes.set_yticks(range(len(workers)), workers, parse_math=False)
    axes.set_ylim(len(workers) - 0.5, -0.5)
    axes.set_xlabel("seconds. A bar shows its step, after an e for an evaluation.")
    axes.spines[["top", "right"]].set_visible(False)
    patches = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=patches, loc="outside upper center", ncols=len(patches), frameon=False)
    return as_image(figure)


def _name(unit: Unit) -> str:
    return unit.kind if unit.kind in COLOURS else unit.stage
