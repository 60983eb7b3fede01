"""What a benchmark returns, and how that is shown."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Timing:
    label: str
    seconds: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        scale, unit = (1e6, "µs") if self.median < 1e-3 else (1e3, "ms") if self.median < 10 else (1, "s")
        if len(self.seconds) == 1:
            return f"{self.label}: {self.median * scale:.1f} {unit}"
        low, median, high = (each * scale for each in statistics.quantiles(self.seconds, method="inclusive"))
        return f"{self.label}: {median:.1f} {unit} ({low:.1f} to {high:.1f})"


@dataclass(frozen=True)
class Result:
    """Without a floor, it is only for information."""

    title: str
    measured: Timing
    floor: Timing | None = None
    target: float | None = None

    @property
    def ratio(self) -> float | None:
        return self.measured.median / self.floor.median if self.floor else None

    @property
    def met(self) -> bool | None:
        return self.ratio <= self.target if self.ratio and self.target else None

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"ratio": self.ratio, "met": self.met}


def interleave(
    rounds: int, measured: Callable[[], float], floor: Callable[[], float]
) -> tuple[list[float], list[float]]:
    """Takes turns to go first, so that drift and noise fall on both alike. One more round, the first, warms up."""
    samples: tuple[list[float], list[float]] = ([], [])
    for number in range(rounds + 1):
        for side in (0, 1) if number % 2 else (1, 0):
            samples[side].append((measured, floor)[side]())
    return samples[0][1:], samples[1][1:]


def markdown_table(results: Sequence[Result]) -> str:
    lines = ["| Benchmark | Median (quartiles) | Floor | Samples | Ratio | Target |", "|---|---|---|---|---|---|"]
    for result in results:
        ratio = f"{result.ratio:.2f}x" if result.ratio else ""
        target = f"{result.target:g}x, {'met' if result.met else 'missed'}" if result.target else ""
        cells = (result.title, result.measured, result.floor or "", len(result.measured.seconds), ratio, target)
        lines.append("| " + " | ".join(map(str, cells)) + " |")
    return "\n".join(lines)
