"""The geometry of a picture: its two axes, and where a value lies on each.

The templates write the SVG. That takes a hundredth of the time that matplotlib needs to draw it,
which a worker would spend at every step, and all text gets the same escaping.
"""

from dataclasses import dataclass
from typing import NamedTuple

from matplotlib.ticker import MaxNLocator

# The size of a picture, and the edges of the area within its axes.
WIDTH, HEIGHT = 360, 210
LEFT, RIGHT, TOP, BOTTOM = 58, 346, 8, 170
# A range that is less than this share of its values is only their rounding.
NARROWEST = 1e-9


class Box(NamedTuple):
    """A rectangle in a picture."""

    x: float
    y: float
    width: float
    height: float


@dataclass
class Axis:
    """A labelled range of values."""

    label: str
    low: float
    high: float
    is_of_integers: bool = False

    def __post_init__(self) -> None:
        if self.high - self.low <= NARROWEST * abs(self.high):
            margin = max(1.0 if self.is_of_integers else 0.5, abs(self.high) / 10)
            self.low -= margin
            self.high += margin

    def share(self, value: float) -> float:
        """Says how far along the axis a value is, from 0 to 1."""
        return (value - self.low) / (self.high - self.low)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Round values on the axis, each with its label."""
        locator = MaxNLocator(5, steps=[1, 2, 5, 10], integer=self.is_of_integers, min_n_ticks=1)
        if not self.is_of_integers:
            locator.set_params(min_n_ticks=3)
        values = map(float, locator.tick_values(self.low, self.high))
        shown = [value for value in values if -NARROWEST <= self.share(value) <= 1 + NARROWEST]
        for digits in range(3, 12):
            labels = [_short(value, digits) for value in shown]
            if len(set(labels)) == len(labels):
                break
        return list(zip(shown, labels, strict=True))


class Plot(NamedTuple):
    """Two axes, which turn values into places in the picture."""

    across: Axis
    up: Axis

    def x(self, value: float) -> float:
        return round(LEFT + self.across.share(value) * (RIGHT - LEFT), 1)

    def y(self, value: float) -> float:
        return round(BOTTOM - self.up.share(value) * (BOTTOM - TOP), 1)

    def box(self, left: float, right: float, bottom: float, top: float) -> Box:
        """Returns the rectangle between these values. It is never too thin to be seen."""
        width = max(self.x(right) - self.x(left), 1.5)
        height = max(self.y(bottom) - self.y(top), 1.5)
        return Box(
            self.x(left), round(self.y(bottom) - height, 1), round(width, 1), round(height, 1)
        )

    def line(self, points: list[tuple[float, float]]) -> str:
        """Returns the `points` of an SVG line through these values."""
        return " ".join(f"{self.x(x)},{self.y(y)}" for x, y in points)


def number(value: float | None) -> str:
    """Writes a number to be read: with four digits, and in full up to a billion."""
    if value is None:
        return "none"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value + 0.0:.4g}"


def _short(value: float, digits: int) -> str:
    """Writes a tick's label, for which there is room for about six characters."""
    for unit, suffix in ((1e6, "M"), (1e3, "k")):
        if 10 * unit <= abs(value) < 1e10:
            return f"{value / unit:.{digits + 1}g}{suffix}"
    return f"{value + 0.0:.{digits + 1}g}"
