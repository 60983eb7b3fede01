"""What the charts share: their width, their scales and their grids."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from autoscaler.config.units import format_duration
from autoscaler.report.markup import Markup, join, tag

WIDTH = 1000
LEFT = 120
RIGHT = 976
AXIS_HEIGHT = 22
_MOST_TICKS = 8
_TIME_STEPS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200)
_DAY = 86_400


@dataclass(frozen=True, slots=True)
class TimeAxis:
    """Maps times to x coordinates."""

    start: float
    end: float

    @property
    def span(self) -> float:
        return max(self.end - self.start, _TIME_STEPS[0])

    def x(self, time: float) -> float:
        return LEFT + (time - self.start) / self.span * (RIGHT - LEFT)

    def grid(self, height: float) -> Markup:
        least = self.span / _MOST_TICKS
        step = next((each for each in _TIME_STEPS if each >= least), _DAY * round_step(least / _DAY))
        ticks = (number * step for number in range(int(self.span / step) + 1))
        return grid(((self.x(self.start + each), format_duration(each)) for each in ticks), height)


def round_step(least: float) -> int:
    """Returns the first of 1, 2, 5, 10, 20… that is at least `least`."""
    power = int(10 ** math.floor(math.log10(max(least, 1))))
    return next(each * power for each in (1, 2, 5, 10) if each * power >= least)


def grid(ticks: Iterable[tuple[float, str]], height: float) -> Markup:
    return join(
        join([tag("line", x1=x, x2=x, y1=0, y2=height), tag("text", label, x=x, y=height + 16, class_="tick")])
        for x, label in ticks
    )


def row_label(text: str, y: float) -> Markup:
    return tag("text", text, x=LEFT - 10, y=y + 4)


def chart(description: str, style: str, height: float, *parts: str) -> Markup:
    box = f"0 0 {WIDTH} {height + AXIS_HEIGHT:g}"
    return tag("div", tag("svg", *parts, viewBox=box, role="img", aria_label=description, class_=style), class_="chart")
