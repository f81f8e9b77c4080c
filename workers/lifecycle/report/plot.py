"""The geometry of a picture: its two axes, and where a value lies on each.

The templates write the SVG. That takes milliseconds, where matplotlib would hold up a worker for a
dozen figures at every step, and all text gets the same escaping.
"""

from dataclasses import dataclass
from typing import NamedTuple

from matplotlib.ticker import MaxNLocator

# The size of a picture, and the edges of the area within its axes.
WIDTH, HEIGHT = 360, 210
LEFT, RIGHT, TOP, BOTTOM = 58, 342, 8, 170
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
            # A share or a length that stays at 0 gets no negative labels.
            self.low -= margin / 20 if self.low == 0 else margin
            self.high += margin

    def share(self, value: float) -> float:
        """Says how far along the axis a value is, from 0 to 1."""
        return (value - self.low) / (self.high - self.low)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Round values on the axis, each with its label."""
        fewest = 1 if self.is_of_integers else 3
        locator = MaxNLocator(
            5, steps=[1, 2, 5, 10], integer=self.is_of_integers, min_n_ticks=fewest
        )
        values = map(float, locator.tick_values(self.low, self.high))
        shown = [value for value in values if -NARROWEST <= self.share(value) <= 1 + NARROWEST]
        unit, suffix = _unit_for(max(abs(self.low), abs(self.high)))
        for digits in range(4, 13):
            labels = [f"{value / unit:.{digits}g}{suffix}" if value else "0" for value in shown]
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


def _unit_for(largest: float) -> tuple[float, str]:
    """Chooses the unit of an axis's labels and its suffix, as there is room for six characters."""
    if 1e4 <= largest < 1e10:
        return (1e3, "k") if largest < 1e6 else (1e6, "M")
    return 1.0, ""
