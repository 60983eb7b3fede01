"""The sizes to try, one after another, that cost the least for a task drawn from earlier ones.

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
"""Before any evidence, a peak that sets a record is taken to do so by about a tenth."""
_MARGINS = tuple(GROWTH ** (0.5 ** (step / 2)) for step in range(14, -3, -1))
"""What is tried above the largest peak: from half a percent more to four times as much."""
_HALF_LIFE = 128
"""A task counts half as much once this many have followed it."""
_DURATIONS_TO_TRUST = 512
_SHORTEST_SECONDS = 0.001
_REPLAN_SHARE = 16


class Ladder(NamedTuple):
    rungs: tuple[float, ...]
    cost: float
    """Expected, for each unit of weight."""


def is_stale(new_tasks: int, all_tasks: int) -> bool:
    """Whether to work a ladder out again. Waiting for a share of the history keeps the cost of a task constant."""
    return new_tasks >= all_tasks // _REPLAN_SHARE


def weighted(tasks: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Each peak with its weight, from peaks and durations, oldest first: long and recent tasks count for more.

    Single durations are mostly noise, so a short history goes by how duration varies with the peak, as a power law.
    """
    count = len(tasks)
    durations = [max(seconds, _SHORTEST_SECONDS) for _, seconds in tasks]
    logs = [math.log(peak) for peak, _ in tasks]
    mean = sum(logs) / count
    offsets = [each - mean for each in logs]
    covariance = sum(offset * math.log(seconds) for offset, seconds in zip(offsets, durations, strict=True))
    power = covariance / (1 + sum(offset * offset for offset in offsets))  # The 1 is a prior of no relation.
    fitted = [math.exp(power * offset) for offset in offsets]
    trust = count / (count + _DURATIONS_TO_TRUST)
    per_second, per_fit = trust / sum(durations), (1 - trust) / sum(fitted)
    return [
        (peak, (seconds * per_second + fit * per_fit) * 0.5 ** (age / _HALF_LIFE))
        for (peak, _), seconds, fit, age in zip(tasks, durations, fitted, range(count, 0, -1), strict=True)
    ]


def best_ladder(samples: Iterable[tuple[float, float]]) -> Ladder:
    """Takes at least one pair of a peak and its weight, both positive."""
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
    """Sizes above every peak, largest first, each with the weight that exceeds it; and the weight above them all.

    The next task is as likely to be the largest as any earlier one was, so it gets the weight of one of the largest.
    By how much follows a Pareto tail, fitted to those. The margin thus shrinks with experience, and grows with spread.
    """
    top = ordered[: math.isqrt(4 * len(ordered))]
    unseen = sum(weight for _, weight in top) / len(top)
    spread = _PRIOR_EXCESS + sum(math.log(peak / top[-1][0]) for peak, _ in top)
    largest = top[0][0]
    return [
        (largest * margin, unseen * (1 + math.log(margin) / spread) ** -len(top)) for margin in reversed(_MARGINS)
    ], unseen


def _cheapest_ladder(steps: list[tuple[float, float]], whole_weight: float) -> tuple[tuple[float, ...], float]:
    """From the top down, the best size to follow a failure at each size.

    Going on to a size costs that size times the weight still to be served, plus all that follows a failure there: a
    line in the weight. Only the lines' lower envelope is kept, which makes this linear in the number of steps.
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
