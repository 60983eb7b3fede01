"""Finds the ladder of sizes, tried one after another, that costs least for a task like the earlier ones.

An attempt costs its size times the task's duration, whether or not it fails. What the task really uses is the same
under any sizes, so the least cost is also the least waste.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

GROWTH = 2.0
"""The factor from one attempt to the next, where nothing is known."""
_PRIOR_EXCESS = 0.1
"""Before there is evidence, a new record peak is assumed to exceed the old one by about a tenth."""
_MARGINS = tuple(GROWTH ** (0.5 ** (step / 2)) for step in range(14, -3, -1))
"""The candidate sizes above the largest peak, as factors: from half a percent more to four times as much."""
_HALF_LIFE = 128
"""A task counts half as much once this many have followed it."""
_DURATIONS_TO_TRUST = 512
_SHORTEST_SECONDS = 0.001
_REPLAN_SHARE = 16


class Ladder(NamedTuple):
    """Sizes in ascending order, and their expected cost."""

    rungs: tuple[float, ...]
    cost: float
    """The expected cost for each unit of weight."""


def is_stale(new_tasks: int, all_tasks: int) -> bool:
    """Whether to recompute a ladder. Waiting for a share of the history keeps the amortized cost constant."""
    return new_tasks >= all_tasks // _REPLAN_SHARE


def weighted(tasks: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Turns (peak, seconds) pairs, oldest first, into (peak, weight) pairs. Long and recent tasks weigh more.

    Single durations are mostly noise, so a short history uses a power law of duration against peak instead.
    """
    count = len(tasks)
    durations = [max(seconds, _SHORTEST_SECONDS) for _, seconds in tasks]
    logs = [math.log(peak) for peak, _ in tasks]
    mean = sum(logs) / count
    offsets = [each - mean for each in logs]
    covariance = sum(offset * math.log(seconds) for offset, seconds in zip(offsets, durations, strict=True))
    power = covariance / (1 + sum(offset * offset for offset in offsets))  # Adding 1 shrinks the slope toward 0.
    fitted = [math.exp(power * offset) for offset in offsets]
    trust = count / (count + _DURATIONS_TO_TRUST)
    per_second, per_fit = trust / sum(durations), (1 - trust) / sum(fitted)
    return [
        (peak, (seconds * per_second + fit * per_fit) * 0.5 ** (age / _HALF_LIFE))
        for (peak, _), seconds, fit, age in zip(tasks, durations, fitted, range(count, 0, -1), strict=True)
    ]


def best_ladder(samples: Iterable[tuple[float, float]]) -> Ladder:
    """Returns the cheapest ladder for (peak, weight) pairs. There must be at least one, and both must be positive."""
    ordered = sorted(samples, reverse=True)
    steps, unseen = _beyond_the_largest(ordered)
    weight_above = unseen
    for peak, weight in ordered:
        if peak < steps[-1][0]:
            steps.append((peak, weight_above))
        weight_above += weight
    rungs, cost = _cheapest_ladder(steps, weight_above)
    return Ladder(rungs, cost / weight_above)


def _beyond_the_largest(ordered: list[tuple[float, float]]) -> tuple[list[tuple[float, float]], float]:
    """Returns candidate sizes above every peak, largest first, each with the weight of tasks expected to exceed it.

    Also returns the weight of tasks above the largest peak. The next task is as likely to set a record as any earlier
    one was, so it gets the weight of one of the largest. Its excess follows a Pareto tail fitted to those, so the
    margin shrinks with experience and grows with spread.
    """
    top = ordered[: math.isqrt(4 * len(ordered))]
    unseen = sum(weight for _, weight in top) / len(top)
    spread = _PRIOR_EXCESS + sum(math.log(peak / top[-1][0]) for peak, _ in top)
    largest = top[0][0]
    return [
        (largest * margin, unseen * (1 + math.log(margin) / spread) ** -len(top)) for margin in reversed(_MARGINS)
    ], unseen


def _cheapest_ladder(steps: list[tuple[float, float]], whole_weight: float) -> tuple[tuple[float, ...], float]:
    """Finds the best size to follow a failure at each size, by dynamic programming from the top down.

    Moving to a size costs that size times the weight still to be served, plus all that follows a failure there. That is
    linear in the weight, so keeping only the lower envelope of those lines makes the whole search linear.
    """
    top, weight_above_top = steps[0]
    envelope = deque([(top, weight_above_top * top * GROWTH * GROWTH)])
    following: dict[float, float] = {}
    for size, weight in (*steps[1:], (0.0, whole_weight)):
        while len(envelope) > 1 and (
            envelope[1][0] * weight + envelope[1][1] <= envelope[0][0] * weight + envelope[0][1]
        ):
            envelope.popleft()
        following[size], rest = envelope[0]
        cost = following[size] * weight + rest
        while len(envelope) > 1:
            (far_size, far_cost), (near_size, near_cost) = envelope[-2], envelope[-1]
            if (cost - far_cost) * (far_size - near_size) > (near_cost - far_cost) * (far_size - size):
                break
            envelope.pop()
        envelope.append((size, cost))
    rungs = [following[0.0]]
    while rungs[-1] in following:
        rungs.append(following[rungs[-1]])
    return tuple(rungs), cost
