"""Keeps calls to the cluster few: a bounded number at once, and only a probe now and then while they fail."""

from __future__ import annotations

import asyncio
import random
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager, suppress

from cachetools import LRUCache

from autoscaler.managers.clusters.driver import ClusterBusy, NotNow

MOST_CALLS_AT_ONCE = 8
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 10.0
_LONGEST_ASKED_PAUSE = 60.0
_REMEMBERED_KINDS = 10_000


class _Gate:
    """Open while calls succeed. After a failure it lets one through at a time, each after a longer pause."""

    def __init__(self) -> None:
        self.reason = ""
        self._pause = 0.0
        self._opens_at = 0.0
        self._turn = asyncio.Lock()
        self._reopened = asyncio.Event()

    async def wait(self) -> None:
        loop = asyncio.get_running_loop()
        async with self._turn:
            while self.reason and loop.time() < self._opens_at:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(self._opens_at):
                        await self._reopened.wait()
            if self.reason:
                self._pause = min(2 * self._pause, LONGEST_PAUSE)
                self._opens_at = loop.time() + self._pause * random.uniform(0.8, 1.0)

    def shut(self, reason: str, at_least: float = 0.0) -> None:
        if not self.reason:
            self._pause, self._opens_at = FIRST_PAUSE, 0.0
        pause = max(FIRST_PAUSE, min(at_least, _LONGEST_ASKED_PAUSE))
        self._opens_at = max(self._opens_at, asyncio.get_running_loop().time() + pause)
        self.reason = reason or "the cluster gave no reason"
        self._reopened.clear()

    def open(self) -> None:
        self.reason = ""
        self._reopened.set()


class Pacer:
    def __init__(self) -> None:
        self._calls = asyncio.Semaphore(MOST_CALLS_AT_ONCE)
        self._cluster = _Gate()
        self._kinds: LRUCache[Hashable, _Gate] = LRUCache(_REMEMBERED_KINDS)

    @asynccontextmanager
    async def turn(self, kind: Hashable, held_up: Callable[[str], None] = lambda _: None) -> AsyncIterator[None]:
        """Waits until a call may be made, and learns from how it ends."""
        gates = (self._kinds.setdefault(kind, _Gate()), self._cluster)
        while True:
            were_shut = [bool(gate.reason) for gate in gates]
            for gate in gates:
                if gate.reason:
                    held_up(gate.reason)
                    await gate.wait()
            async with self._calls:
                # A call ahead in the queue may have failed meanwhile.
                if any(gate.reason and not was_shut for gate, was_shut in zip(gates, were_shut, strict=True)):
                    continue
                try:
                    yield
                except ClusterBusy as error:
                    self._cluster.shut(str(error), error.retry_after)
                    raise
                except NotNow as error:
                    self._cluster.open()
                    gates[0].shut(str(error))
                    raise
                # Only a probe proves the trouble over: this call may have begun before it.
                for gate, was_shut in zip(gates, were_shut, strict=True):
                    if was_shut:
                        gate.open()
                return
