"""Limits calls to the cluster: a bounded number at once, and only an occasional trial call while they are failing."""

from __future__ import annotations

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AbstractContextManager, asynccontextmanager, suppress

from cachetools import LRUCache

from autoscaler._util.backoff import backoff_delay
from autoscaler.managers.cluster.driver import ClusterBusy, RetryLater
from autoscaler.managers.cluster.supervision import catch_errors
from autoscaler.managers.unexpected import describe_error

MOST_CALLS_AT_ONCE = 8
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 10.0
LONGEST_ASKED_PAUSE = 60.0
_REMEMBERED_KINDS = 10_000

log = logging.getLogger(__name__)


class _CircuitBreaker:
    """Lets all calls through until one fails. It then allows one trial call at a time, with exponential backoff."""

    def __init__(self) -> None:
        self.reason = ""
        """Why the breaker is tripped; empty while calls succeed."""
        self._generation = 0
        self._attempts = 0
        self._next_trial_at = 0.0
        self._queue = asyncio.Lock()
        self._recovered = asyncio.Event()

    async def wait(self, on_wait: Callable[[str], None]) -> int:
        """Waits until a call may go ahead, and returns the breaker's generation, which rises each time it trips."""
        loop = asyncio.get_running_loop()
        if self.reason:
            on_wait(self.reason)
        async with self._queue:
            while self.reason and loop.time() < self._next_trial_at:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(self._next_trial_at):
                        await self._recovered.wait()
            if self.reason:
                self._attempts += 1
                pause = backoff_delay(self._attempts, FIRST_PAUSE, LONGEST_PAUSE)
                self._next_trial_at = loop.time() + pause * random.uniform(0.8, 1.0)
            return self._generation

    def admits(self, generation: int) -> bool:
        """Whether a call may still go ahead, given the generation that `wait` returned to it."""
        return not self.reason or generation == self._generation

    def trip(self, reason: str, at_least: float = 0.0) -> None:
        """Records a failure, and delays the next call by at least `at_least` seconds."""
        if not self.reason:
            self._attempts, self._next_trial_at = 1, 0.0
            self._generation += 1
        pause = max(FIRST_PAUSE, min(at_least, LONGEST_ASKED_PAUSE))
        self._next_trial_at = max(self._next_trial_at, asyncio.get_running_loop().time() + pause)
        self.reason = reason or "the cluster gave no reason"
        self._recovered.clear()

    def record_success(self, generation: int) -> None:
        """Resets the breaker after a trial call. A call that began before the breaker tripped proves nothing."""
        if generation == self._generation:
            self.reason = ""
            self._recovered.set()


class CallThrottle:
    """Bounds concurrent calls, with one circuit breaker for the whole cluster and one for each kind of call."""

    def __init__(self) -> None:
        self._calls = asyncio.Semaphore(MOST_CALLS_AT_ONCE)
        self.reads = asyncio.Semaphore(MOST_CALLS_AT_ONCE // 2)
        """Acquired before `turn` by calls that read output, so that slow nodes cannot delay starts and stops."""
        self._cluster = _CircuitBreaker()
        self._kinds: LRUCache[Hashable, _CircuitBreaker] = LRUCache(_REMEMBERED_KINDS)

    @asynccontextmanager
    async def turn(self, kind: Hashable, on_wait: Callable[[str], None] = lambda _: None) -> AsyncIterator[None]:
        """Waits until a call of this `kind` may be made in the block. If it must wait, `on_wait` gets the reason.

        `ClusterBusy` from the block trips the cluster's breaker, and `RetryLater` trips that of `kind`.
        """
        own, cluster = self._kinds.setdefault(kind, _CircuitBreaker()), self._cluster
        while True:
            own_generation, cluster_generation = await own.wait(on_wait), await cluster.wait(on_wait)
            async with self._calls:
                # A call ahead in the queue may have failed meanwhile.
                if not (own.admits(own_generation) and cluster.admits(cluster_generation)):
                    continue
                try:
                    yield
                except ClusterBusy as error:
                    cluster.trip(str(error), error.retry_after)
                    raise
                except RetryLater as error:
                    cluster.record_success(cluster_generation)
                    own.trip(str(error))
                    raise
                cluster.record_success(cluster_generation)
                own.record_success(own_generation)
                return


def retry_on_unexpected_error(subject: str) -> AbstractContextManager[None]:
    """Logs an unexpected exception from a driver, and raises `RetryLater` in its place."""

    def retry(error: BaseException) -> None:
        if isinstance(error, ClusterBusy | RetryLater):
            raise error
        log.error("A call for %s failed", subject, exc_info=error)
        raise RetryLater(describe_error(error)) from error

    return catch_errors(retry)
