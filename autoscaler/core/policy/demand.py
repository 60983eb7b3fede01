"""The arithmetic of how many workers a backlog or a deadline calls for. `reconcile.autoscaling` acts on it."""

from __future__ import annotations

import math
from collections import deque

# These are shares of the time from the first report to the deadline.
_AIM_EARLY = 0.02
_RATE_MEMORY = 0.25
_LONGEST_TRIAL = 0.1


def workers_for_demand(backlog: int, held: int, busy_workers: int, tasks_per_worker: int) -> int:
    return max(busy_workers, -(-(backlog + held) // tasks_per_worker))


class RecentPeak:
    """The maximum over a sliding window of time. Each value holds until the next one is added."""

    def __init__(self, wanted: int) -> None:
        self._latest = wanted
        self._earlier: deque[tuple[int, float]] = deque()
        """Descending values, each with the time at which it stopped holding."""

    def add(self, wanted: int, now: float, seconds: float) -> int:
        """Adds a value, and returns the maximum over the last `seconds`."""
        earlier = self._earlier
        earlier.append((self._latest, now))
        self._latest = wanted
        while earlier and earlier[-1][0] <= wanted:
            earlier.pop()
        while earlier and earlier[0][1] + seconds <= now:
            earlier.popleft()
        return earlier[0][0] if earlier else wanted


class Throughput:
    """Measures tasks done per worker-second. Older evidence decays, since tasks and machines change."""

    def __init__(self, remaining: int, now: float) -> None:
        self._began_at = self._counted_at = self._advanced_at = now
        self._remaining = remaining
        self._working = 0
        self._trusted = False
        self._spent = 0.0
        """Worker-seconds since a task was last seen to end."""
        self._tasks = self._worker_seconds = 0.0

    def count(self, working: int, now: float) -> None:
        """Records that `working` workers are running from `now` on."""
        self._spent += self._working * (now - self._counted_at)
        self._working, self._counted_at = working, now

    def workers_for(self, remaining: int, deadline: float, now: float) -> int | None:
        """Returns the workers needed to meet the deadline, or None until the rate is known well enough."""
        span = max(deadline - self._began_at, 1e-3)
        self.count(self._working, now)
        # An unchanged count is not evidence, since long tasks end in bursts. A higher count hides the work done.
        if remaining != self._remaining:
            if remaining < self._remaining and self._spent:
                kept = math.exp((self._advanced_at - now) / (_RATE_MEMORY * span))
                self._tasks = self._tasks * kept + self._remaining - remaining
                self._worker_seconds = self._worker_seconds * kept + self._spent
            self._remaining, self._spent, self._advanced_at = remaining, 0.0, now
        if now >= deadline:
            return remaining
        # Early on, time spent on unfinished tasks is charged to the few that ended, so the rate seems too low.
        self._trusted |= self._tasks >= 2 * max(1, self._working) or now - self._began_at >= _LONGEST_TRIAL * span
        if not self._tasks or not self._trusted:
            return None
        margin = _AIM_EARLY * span
        seconds = max(deadline - margin - now, margin)
        return min(remaining, math.ceil(remaining * self._worker_seconds / self._tasks / seconds))
