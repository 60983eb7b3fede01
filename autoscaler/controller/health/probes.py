"""Repeats the health probes that the core names, and gives each change of a result back as a report."""

from __future__ import annotations

import asyncio
import errno
import logging
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from autoscaler.controller.controller import Call
from autoscaler.core.commands import WorkerHeartbeat
from autoscaler.core.state.effects import Probe
from autoscaler.model.errors import AutoscalerError

# Each takes a file descriptor of the driver's.
_MAX_CONCURRENT_PROBES = 100
_FIRST_PAUSE = 0.05
_PAUSE_GROWTH = 1.3


TIMEOUT = 5.0
_DRAIN_TIMEOUT = 0.25
_MAX_RESPONSE_BYTES = 64 * 1024
_STATUS_LINE = re.compile(rb"HTTP/1\.\d (\d{3})\b")
_LOCAL_RESOURCE_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)

log = logging.getLogger(__name__)


class Prober:
    """Its thread starts with the first probe. Neither method may be called while the other runs."""

    def __init__(self, execute: Callable[[Call], Future[Any]]) -> None:
        self._execute = execute
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._concurrency = asyncio.Semaphore(_MAX_CONCURRENT_PROBES)

    def update(self, changes: Mapping[int, Probe | None]) -> None:
        """Returns at once."""
        if not self._running and any(changes.values()):
            loop = asyncio.SelectorEventLoop()
            thread = threading.Thread(target=_run, args=(loop,), name="autoscaler-probes", daemon=True)
            thread.start()
            self._running = loop, thread
        if self._running and changes:
            self._running[0].call_soon_threadsafe(self._apply_changes, dict(changes))

    def close(self) -> None:
        if self._running:
            (loop, thread), self._running = self._running, None
            loop.call_soon_threadsafe(loop.stop)
            thread.join()

    def _apply_changes(self, changes: Mapping[int, Probe | None]) -> None:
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
            async with self._concurrency:
                healthy = await is_healthy(probe.address, probe.http_path)
            if healthy is not None and healthy != reported and await self._report(probe, healthy):
                reported = healthy
            pause = probe.interval if healthy else min(pause * _PAUSE_GROWTH, probe.interval)
            await asyncio.sleep(pause)

    async def _report(self, probe: Probe, healthy: bool) -> bool:
        try:
            await asyncio.wrap_future(
                self._execute(Call(WorkerHeartbeat(probe.worker, healthy, attempt=probe.attempt)))
            )
        except AutoscalerError as error:
            log.debug("The health of %s was not recorded, and will be reported again: %s", probe.worker, error)
            return False
        return True


def _run(loop: asyncio.AbstractEventLoop) -> None:
    try:
        loop.run_forever()
        while tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(tasks))
    finally:
        loop.close()


async def is_healthy(address: str, http_path: str) -> bool | None:
    """With no path, it only connects. None if this machine could not try, which says nothing about the worker."""
    host, _, port = address.rpartition(":")
    deadline = asyncio.get_running_loop().time() + TIMEOUT
    try:
        async with asyncio.timeout_at(deadline):
            reader, writer = await asyncio.open_connection(host.strip("[]"), int(port), limit=_MAX_RESPONSE_BYTES)
        try:
            # On loopback, a port that nobody listens on can be picked as the source, and so connect to itself.
            if writer.get_extra_info("sockname") == writer.get_extra_info("peername"):
                return False
            if not http_path:
                return True
            writer.write(f"GET {http_path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n".encode())
            async with asyncio.timeout_at(deadline):
                status = await _read_status(reader)
            await _drain_response(reader)
            return 200 <= status < 400
        finally:
            writer.transport.abort()
    except OSError as error:
        return None if error.errno in _LOCAL_RESOURCE_ERRORS else False
    except (ValueError, OverflowError, EOFError, asyncio.LimitOverrunError):
        return False


async def _read_status(reader: asyncio.StreamReader) -> int:
    """0 for an answer that is not HTTP."""
    while match := _STATUS_LINE.match(await reader.readline()):
        if (status := int(match[1])) >= 200:
            return status
        while (await reader.readline()).strip():  # The headers of an interim answer.
            pass
    return 0


async def _drain_response(reader: asyncio.StreamReader) -> None:
    """Hanging up on a server in mid-answer would put an error in its log at every probe."""
    with suppress(OSError, EOFError):
        async with asyncio.timeout(_DRAIN_TIMEOUT):
            await reader.readexactly(_MAX_RESPONSE_BYTES)
