"""Tracks whether a Temporal worker is running activities."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor


class Occupancy(Interceptor):
    """Counts a worker's running activities.

    It needs no lock: the SDK runs interceptors on the event loop, even for activities in threads or processes.
    """

    def __init__(self) -> None:
        self._running = 0
        self._has_started_one = False
        self._sampled_busy = False
        self._became_busy = asyncio.Event()

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _CountingInterceptor(next, self)

    @contextmanager
    def occupied(self) -> Iterator[None]:
        self._running += 1
        self._has_started_one = True
        if not self._sampled_busy:
            self._became_busy.set()
        try:
            yield
        finally:
            self._running -= 1

    def sample(self) -> bool:
        """Returns whether the worker is busy. An activity that started and ended since the last sample counts."""
        self._sampled_busy = self._running > 0 or self._has_started_one
        self._has_started_one = False
        self._became_busy.clear()
        return self._sampled_busy

    async def wait_until_busy(self, seconds: float) -> None:
        """Waits up to `seconds` for an idle worker to become busy.

        No other change ends the wait, so that short activities do not cause a flood of reports.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._became_busy.wait()


class _CountingInterceptor(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, occupancy: Occupancy) -> None:
        super().__init__(next)
        self._occupancy = occupancy

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        with self._occupancy.occupied():
            return await super().execute_activity(input)
