"""Keeps calls to the cluster few: a bounded number at once, and only a probe now and then while they fail."""

from __future__ import annotations

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from cachetools import LRUCache

from autoscaler.managers.cluster.driver import ClusterBusy, RetryLater

MOST_CALLS_AT_ONCE = 8
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 10.0
LONGEST_ASKED_PAUSE = 60.0
_REMEMBERED_KINDS = 10_000

log = logging.getLogger(__name__)


class _CircuitBreaker:
    """Open while calls succeed. After a failure it lets one through at a time, each after a longer pause."""

    def __init__(self) -> None:
        self.reason = ""
        self._closings = 0
        self._pause = 0.0
        self._opens_at = 0.0
        self._turn = asyncio.Lock()
        self._reopened = asyncio.Event()

    async def wait(self, held_up: Callable[[str], None]) -> int:
        """Returns a ticket, which is good until the gate next goes from open to shut."""
        loop = asyncio.get_running_loop()
        if self.reason:
            held_up(self.reason)
        async with self._turn:
            while self.reason and loop.time() < self._opens_at:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(self._opens_at):
                        await self._reopened.wait()
            if self.reason:
                self._pause = min(2 * self._pause, LONGEST_PAUSE)
                self._opens_at = loop.time() + self._pause * random.uniform(0.8, 1.0)
            return self._closings

    def admits(self, ticket: int) -> bool:
        return not self.reason or ticket == self._closings

    def shut(self, reason: str, at_least: float = 0.0) -> None:
        if not self.reason:
            self._pause, self._opens_at = FIRST_PAUSE, 0.0
            self._closings += 1
        pause = max(FIRST_PAUSE, min(at_least, LONGEST_ASKED_PAUSE))
        self._opens_at = max(self._opens_at, asyncio.get_running_loop().time() + pause)
        self.reason = reason or "the cluster gave no reason"
        self._reopened.clear()

    def passed(self, ticket: int) -> None:
        """Only a probe proves the trouble over: any other call began before it."""
        if ticket == self._closings:
            self.reason = ""
            self._reopened.set()


class CallThrottle:
    def __init__(self) -> None:
        self._calls = asyncio.Semaphore(MOST_CALLS_AT_ONCE)
        self.reads = asyncio.Semaphore(MOST_CALLS_AT_ONCE // 2)
        """Taken first by whoever reads output, so that slow nodes cannot hold up starting and stopping."""
        self._cluster = _CircuitBreaker()
        self._kinds: LRUCache[Hashable, _CircuitBreaker] = LRUCache(_REMEMBERED_KINDS)

    @asynccontextmanager
    async def turn(self, kind: Hashable, held_up: Callable[[str], None] = lambda _: None) -> AsyncIterator[None]:
        """Waits until a call may be made, and learns from how it ends."""
        own, cluster = self._kinds.setdefault(kind, _CircuitBreaker()), self._cluster
        while True:
            own_ticket, cluster_ticket = await own.wait(held_up), await cluster.wait(held_up)
            async with self._calls:
                # A call ahead in the queue may have failed meanwhile.
                if not (own.admits(own_ticket) and cluster.admits(cluster_ticket)):
                    continue
                try:
                    yield
                except ClusterBusy as error:
                    cluster.shut(str(error), error.retry_after)
                    raise
                except RetryLater as error:
                    cluster.passed(cluster_ticket)
                    own.shut(str(error))
                    raise
                cluster.passed(cluster_ticket)
                own.passed(own_ticket)
                return


@contextmanager
def retry_on_unexpected_error(subject: str) -> Iterator[None]:
    """A fault in a driver is tried again like a refusal. Its text may hold anything, so only the log gets it."""
    try:
        yield
    except (ClusterBusy, RetryLater):
        raise
    except Exception as error:
        log.exception("A call for %s failed", subject)
        raise RetryLater(f"the manager met an error ({type(error).__name__}); see its log") from error
