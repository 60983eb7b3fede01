"""Repeats the health probes that the core names, and gives each change of a result back as a report."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from autoscaler.controller.health.probe_request import is_healthy
from autoscaler.controller.inputs import Call
from autoscaler.core.commands import Report
from autoscaler.core.state.effects import Probe
from autoscaler.model.errors import AutoscalerError

# Each takes a file descriptor of the driver's.
_MOST_AT_ONCE = 100
_FIRST_PAUSE = 0.05
_PAUSE_GROWTH = 1.3

log = logging.getLogger(__name__)


class Prober:
    """Its thread starts with the first probe. Neither method may be called while the other runs."""

    def __init__(self, execute: Callable[[Call], Future[Any]]) -> None:
        self._execute = execute
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._turns = asyncio.Semaphore(_MOST_AT_ONCE)

    def follow(self, changes: Mapping[int, Probe | None]) -> None:
        """Returns at once."""
        if not self._running and any(changes.values()):
            events = asyncio.SelectorEventLoop()
            thread = threading.Thread(target=_run, args=(events,), name="autoscaler-probes", daemon=True)
            thread.start()
            self._running = events, thread
        if self._running and changes:
            self._running[0].call_soon_threadsafe(self._change, dict(changes))

    def close(self) -> None:
        if self._running:
            (events, thread), self._running = self._running, None
            events.call_soon_threadsafe(events.stop)
            thread.join()

    def _change(self, changes: Mapping[int, Probe | None]) -> None:
        for container_id, probe in changes.items():
            if earlier := self._tasks.pop(container_id, None):
                earlier.cancel()
            if probe:
                self._tasks[container_id] = asyncio.create_task(self._repeat(probe))

    async def _repeat(self, probe: Probe) -> None:
        reported: bool | None = None
        # Quick at first, so that a worker is ready soon after it listens.
        pause = _FIRST_PAUSE
        while True:
            async with self._turns:
                healthy = await is_healthy(probe.address, probe.http_path)
            if healthy is not None and healthy != reported and await self._report(probe, healthy):
                reported = healthy
            pause = probe.interval if healthy else min(pause * _PAUSE_GROWTH, probe.interval)
            await asyncio.sleep(pause)

    async def _report(self, probe: Probe, healthy: bool) -> bool:
        try:
            await asyncio.wrap_future(self._execute(Call(Report(probe.worker, healthy, attempt=probe.attempt))))
        except AutoscalerError as error:
            log.debug("The health of %s was not recorded, and will be reported again: %s", probe.worker, error)
            return False
        return True


def _run(events: asyncio.AbstractEventLoop) -> None:
    try:
        events.run_forever()
        while tasks := asyncio.all_tasks(events):
            for task in tasks:
                task.cancel()
            events.run_until_complete(asyncio.wait(tasks))
    finally:
        events.close()
