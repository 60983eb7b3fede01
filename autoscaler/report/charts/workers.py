"""The chart of the set point and the ready workers over time."""

from __future__ import annotations

from itertools import groupby

from autoscaler.report.charts.axes import LEFT, RIGHT, TimeAxis, chart, round_step, row_label
from autoscaler.report.markup import Markup, tag
from autoscaler.report.timeline import ProfileHistory, Steps

_HEIGHT = 130
_TOP = 8
_MOST_TICKS = 4


def workers_chart(profile: ProfileHistory, axis: TimeAxis) -> Markup:
    most = max(1, *(value for _, value in (*profile.set_points, *profile.ready)))
    scale = (_HEIGHT - _TOP) / most
    parts = [axis.grid(_HEIGHT)]
    for value in range(0, most + 1, round_step(most / _MOST_TICKS)):
        y = _HEIGHT - value * scale
        parts += [tag("line", x1=LEFT, x2=RIGHT, y1=y, y2=y), row_label(f"{value:,}", y)]
    ready = _path(profile.ready, axis, scale)
    parts += [tag("path", d=f"{ready}V{_HEIGHT}H{LEFT}Z", class_="ready-area"), tag("path", d=ready, class_="ready")]
    if profile.set_points:
        parts.append(tag("path", d=_path(profile.set_points, axis, scale), class_="set-point"))
    return chart(f"Set point and ready workers over time, up to {most:,}", "workers", _HEIGHT, *parts)


def _path(steps: Steps, axis: TimeAxis, scale: float) -> str:
    """Returns the SVG path of a step function.

    Steps within one pixel column are drawn as their lowest, highest and last values, so that no dip is lost.
    """
    moves = [f"M{round(axis.x(steps[0][0]))} {_HEIGHT - steps[0][1] * scale:.1f}"]
    for x, column in groupby(steps, key=lambda step: round(axis.x(step[0]))):
        values = [value for _, value in column]
        extremes = (key for key, _ in groupby((min(values), max(values), values[-1])))
        moves += [f"H{x}", *(f"V{_HEIGHT - value * scale:.1f}" for value in extremes)]
    return "".join(moves) + f"H{RIGHT}"
