"""Time as the simulated parts see it."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable
from itertools import count
from typing import Protocol


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    """The part of an asyncio loop that `VirtualClock` has too."""

    def time(self) -> float: ...

    def call_at(self, when: float, callback: Callable[[], object], /) -> Timer: ...


class VirtualTimer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None


class VirtualClock:
    """Jumps from one callback to the next. Those due at the same moment run in the order they were set."""

    def __init__(self, now: float = 0.0) -> None:
        self.now = now
        self.events = 0
        self._heap: list[tuple[float, int, VirtualTimer]] = []
        self._order = count()

    def time(self) -> float:
        return self.now

    def call_at(self, when: float, callback: Callable[[], object], /) -> VirtualTimer:
        timer = VirtualTimer(callback)
        if when < math.inf:
            heapq.heappush(self._heap, (max(when, self.now), next(self._order), timer))
        return timer

    def call_later(self, delay: float, callback: Callable[[], object]) -> VirtualTimer:
        return self.call_at(self.now + delay, callback)

    def advance(self) -> bool:
        """Runs all that is due at the next moment, if there is one."""
        while self._heap and not self._heap[0][2].callback:
            heapq.heappop(self._heap)
        if not self._heap:
            return False
        self.now = self._heap[0][0]
        self.run_for(0)
        return True

    def run_for(self, seconds: float) -> None:
        end, heap = self.now + seconds, self._heap
        while heap and heap[0][0] <= end:
            self.now, _, timer = heapq.heappop(heap)
            if timer.callback:
                self.events += 1
                timer.callback()
        self.now = end
