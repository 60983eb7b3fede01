"""Seeded synthetic task types, for shapes of demand that short traces do not show."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from random import Random

Peaks = Callable[[Random, int], Iterator[float]]


def constant(random: Random, count: int) -> Iterator[float]:
    return (random.gauss(1000, 5) for _ in range(count))


def lognormal(random: Random, count: int) -> Iterator[float]:
    return (1000 * random.lognormvariate(0, 0.5) for _ in range(count))


def narrow(random: Random, count: int) -> Iterator[float]:
    return (1000 * random.lognormvariate(0, 0.1) for _ in range(count))


def bimodal(random: Random, count: int) -> Iterator[float]:
    return ((4000 if random.random() < 0.2 else 400) * random.lognormvariate(0, 0.05) for _ in range(count))


def heavy_tailed(random: Random, count: int) -> Iterator[float]:
    return (300 * random.paretovariate(1.5) for _ in range(count))


def rising(random: Random, count: int) -> Iterator[float]:
    return (500 * 8 ** (number / count) * random.lognormvariate(0, 0.05) for number in range(count))


def wandering(random: Random, count: int) -> Iterator[float]:
    level = 0.0
    for _ in range(count):
        level = 0.98 * level + random.gauss(0, 0.08)
        yield 1000 * math.exp(level + random.gauss(0, 0.05))


def in_runs(random: Random, count: int) -> Iterator[float]:
    level = 1000.0
    for _ in range(count):
        if random.random() < 1 / 30:
            level = 1000 * random.lognormvariate(0, 0.7)
        yield level * random.lognormvariate(0, 0.05)


LOADS: dict[str, tuple[Peaks, float]] = {
    "Nearly constant": (constant, 0),
    "Lognormal, narrow": (narrow, 0),
    "Lognormal, wide": (lognormal, 0),
    "Lognormal, larger runs longer": (lognormal, 1),
    "Bimodal": (bimodal, 0),
    "Bimodal, larger runs longer": (bimodal, 1),
    "Heavy-tailed": (heavy_tailed, 0),
    "Rising eightfold": (rising, 0),
    "Wandering": (wandering, 0),
    "In runs of about 30": (in_runs, 0),
}
"""By name, a generator of peaks and an exponent: a task's duration is proportional to its peak to that power."""


def tasks(load: str, seed: int, count: int) -> list[tuple[float, float]]:
    """Returns each task's peak in MiB and duration in seconds."""
    random, (peaks, power) = Random(seed), LOADS[load]
    return [(peak, 60 * (peak / 1000) ** power * random.lognormvariate(0, 0.7)) for peak in peaks(random, count)]
