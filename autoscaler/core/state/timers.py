"""A priority queue of deadlines, with at most one for each key."""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Iterable, Iterator
from itertools import count
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Timers(Generic[Key]):
    """Deadlines by key. A replaced one stays in the heap until it reaches the top, or stale ones are the majority."""

    def __init__(self) -> None:
        self._deadlines: dict[Key, float] = {}
        self._heap: list[tuple[float, int, Key]] = []
        self._order = count()

    def get(self, key: Key) -> float | None:
        return self._deadlines.get(key)

    def set(self, key: Key, deadline: float | None) -> None:
        if deadline is None:
            self._deadlines.pop(key, None)
        elif self._deadlines.get(key) != deadline:
            self._deadlines[key] = deadline
            heapq.heappush(self._heap, (deadline, next(self._order), key))
            if len(self._heap) > 2 * len(self._deadlines) + 64:
                self._heap = sorted((due, next(self._order), key) for key, due in self._deadlines.items())

    def earliest(self) -> float | None:
        while self._heap:
            deadline, _, key = self._heap[0]
            if self._deadlines.get(key) == deadline:
                return deadline
            heapq.heappop(self._heap)
        return None

    def pop_due(self, now: float) -> Iterable[Key]:
        return self._due(now) if self._heap and self._heap[0][0] <= now else ()

    def _due(self, now: float) -> Iterator[Key]:
        while (deadline := self.earliest()) is not None and deadline <= now:
            key = heapq.heappop(self._heap)[2]
            del self._deadlines[key]
            yield key
