"""What a benchmark returns, and how that is shown."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

SECONDS = "s"
BYTES = "B"
_MULTIPLES = {
    SECONDS: [(1e-6, "µs"), (1e-3, "ms"), (1.0, "s")],
    BYTES: [(1.0, "B"), (2.0**10, "KiB"), (2.0**20, "MiB"), (2.0**30, "GiB")],
}


@dataclass(frozen=True)
class Series:
    """The samples of one side of a comparison. A peer that is not installed has none, and is shown as absent."""

    label: str
    values: Sequence[float]
    unit: str = SECONDS
    """Seconds and bytes are shown in a multiple that suits them. Any other unit, such as "a second", stays as it is."""

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        if not self.values:
            return f"{self.label}: absent"
        scale, unit = _multiple(self.median, self.unit)
        text = f"{self.label}: {_figure(self.median / scale)} {unit}".rstrip()
        if len(self.values) == 1:
            return text
        low, _, high = statistics.quantiles(self.values, method="inclusive")
        return f"{text} ({_figure(low / scale)} to {_figure(high / scale)})"


@dataclass(frozen=True)
class Result:
    """One row of the table. Targets apply to the median; a row with no target is only for information."""

    title: str
    measured: Series
    floor: Series | None = None
    """The baseline to compare with, usually the least code that could do the same job."""
    max_ratio: float | None = None
    """The highest acceptable ratio of `measured` to `floor`."""
    peers: Sequence[Series] = ()
    at_most: float | None = None
    """The highest acceptable median, in the unit of `measured`."""
    at_least: float | None = None
    """The lowest acceptable median, in the unit of `measured`."""

    def __post_init__(self) -> None:
        if not self.measured.values:
            raise ValueError(f"{self.title}: nothing was measured")
        if self.max_ratio is not None and self.ratio_to(self.floor) is None:
            raise ValueError(f"{self.title}: a ratio target needs a floor above zero, in the same unit")

    def ratio_to(self, other: Series | None) -> float | None:
        if other is None or not other.values or not other.median or other.unit != self.measured.unit:
            return None
        return self.measured.median / other.median

    @property
    def targets(self) -> dict[str, bool]:
        """Each target as text, and whether it was met."""
        targets, median, ratio = {}, self.measured.median, self.ratio_to(self.floor)
        if self.max_ratio is not None and ratio is not None:
            targets[f"≤ {self.max_ratio:g}x"] = ratio <= self.max_ratio
        if self.at_most is not None:
            targets[f"≤ {_amount(self.at_most, self.measured.unit)}"] = median <= self.at_most
        if self.at_least is not None:
            targets[f"≥ {_amount(self.at_least, self.measured.unit)}"] = median >= self.at_least
        return targets

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"ratio": self.ratio_to(self.floor), "targets": self.targets}


def interleave(rounds: int, *sides: Callable[[], float]) -> list[list[float]]:
    """Samples each side `rounds` times, after one warm-up round.

    The sides take turns to go first, so that drift and noise affect them equally.
    """
    samples: list[list[float]] = [[] for _ in sides]
    for number in range(rounds + 1):
        for turn in range(len(sides)):
            side = (number + turn) % len(sides)
            samples[side].append(sides[side]())
    return [each[1:] for each in samples]


def markdown_table(results: Sequence[Result]) -> str:
    lines = ["| Benchmark | Median (quartiles) | Samples | Beside | Ratio | Target |", "|---|---|---|---|---|---|"]
    for result in results:
        others = [*([result.floor] if result.floor else []), *result.peers]
        ratios = [result.ratio_to(other) for other in others]
        cells = (
            result.title,
            str(result.measured),
            f"{len(result.measured.values):,}",
            "<br>".join(map(str, others)),
            "<br>".join("-" if ratio is None else f"{_figure(ratio)}x" for ratio in ratios),
            "<br>".join(f"{target}, {'met' if met else '**missed**'}" for target, met in result.targets.items()),
        )
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)


def _multiple(value: float, unit: str) -> tuple[float, str]:
    multiples = _MULTIPLES.get(unit, [(1.0, unit)])
    return next((each for each in reversed(multiples) if abs(value) >= each[0]), multiples[0])


def _amount(value: float, unit: str) -> str:
    scale, unit = _multiple(value, unit)
    return f"{value / scale:,g} {unit}".rstrip()


def _figure(value: float) -> str:
    """Formats a number with at least three significant digits and no exponent."""
    exponent = int(f"{value:.2e}".partition("e")[2])
    return f"{value:,.{max(0, 2 - exponent)}f}"
