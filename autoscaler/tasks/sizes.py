"""Learns from finished tasks what size a new worker needs, and when an enlarged one is no longer worth keeping."""

from __future__ import annotations

from collections import deque

from autoscaler.core.memory.sizer import MemorySizer, memory_for_peak_mb

_RECENT_TASKS = 128
_LARGE_TASKS_TO_LEARN_FROM = 4
_SURPLUS_FACTOR = 1.5
_FIRST_STREAK = 4
_LONGEST_STREAK = 1024


class WorkerSizes:
    """`learn_memory` cannot do this, since it sees one peak for each container, and a container runs many tasks."""

    def __init__(self, memory_mb: int, cap_mb: int, *, learns: bool) -> None:
        self.memory_mb = memory_mb
        self._sizer = MemorySizer(memory_mb, cap_mb)
        self._learns = learns
        self._large_tasks = 0
        # The sizer is given these only when a size is needed, since it costs more than a short task does.
        self._unobserved: deque[tuple[int, float]] = deque(maxlen=_RECENT_TASKS)
        self._streak_to_shrink = 0
        self._has_shrunk = False

    def record(self, peak_mb: int, seconds: float) -> None:
        """Takes a task that completed."""
        self._unobserved.append((peak_mb, seconds))
        self._large_tasks += peak_mb > self.memory_mb

    def record_growth(self) -> None:
        """Takes a worker's growth. If one had just been given up, the next is kept for twice as many small tasks."""
        if self._has_shrunk:
            self._has_shrunk = False
            self._streak_to_shrink = min(max(2 * self._streak_to_shrink, _FIRST_STREAK), _LONGEST_STREAK)

    def starting_mb(self) -> int:
        """Returns the size for a new worker, which is never below the profile's `memory`."""
        if not self._learns or self._large_tasks < _LARGE_TASKS_TO_LEARN_FROM:
            return self.memory_mb
        while self._unobserved:
            self._sizer.observe(*self._unobserved.popleft())
        learnt_mb = self._sizer.recommend()
        return memory_for_peak_mb(learnt_mb) if learnt_mb > self.memory_mb else self.memory_mb

    def should_shrink(self, size_mb: int, small_streak: int) -> bool:
        """Whether to replace a worker whose last `small_streak` tasks each used under half of its size."""
        if size_mb <= self.memory_mb or small_streak < self._streak_to_shrink:
            return False
        starting_mb = self.starting_mb()
        shrinks = starting_mb == self.memory_mb or size_mb > starting_mb * _SURPLUS_FACTOR
        self._has_shrunk |= shrinks
        return shrinks
