"""The clock interface of the simulated components, and a virtual clock that implements it."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable
from itertools import count
from typing import Protocol


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    """The methods that an asyncio event loop and `VirtualClock` have in common."""

    def time(self) -> float: ...

    def call_at(self, when: float, callback: Callable[[], object], /) -> Timer: ...


class VirtualTimer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None


class VirtualClock:
    """A clock that jumps from one callback to the next. Callbacks due together run in the order they were set."""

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
        """Jumps to the next callback, and runs all that are due then. Returns False if there is none."""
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
