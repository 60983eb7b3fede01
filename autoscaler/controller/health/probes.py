"""Runs the TCP and HTTP health probes that the core asks for, and reports each change of result as a heartbeat."""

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

from autoscaler._util.tasks import spawn
from autoscaler.controller.controller import Call
from autoscaler.core.commands import WorkerHeartbeat
from autoscaler.core.state.effects import Probe
from autoscaler.model.errors import AutoscalerError

# Each probe uses a file descriptor of the process that runs the pool, which may be the user's program.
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
    """Runs probes on its own thread, which starts with the first probe. Its methods are not thread-safe."""

    def __init__(self, execute: Callable[[Call], Future[Any]]) -> None:
        self._execute = execute
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._concurrency = asyncio.Semaphore(_MAX_CONCURRENT_PROBES)

    def update(self, changes: Mapping[int, Probe | None]) -> None:
        """Starts, replaces or (for None) cancels probes, by container id. It does not block."""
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
                self._tasks[container_id] = spawn(self._repeat(probe), f"The health probe of {probe.worker}")

    async def _repeat(self, probe: Probe) -> None:
        reported: bool | None = None
        # Probe often at first, so that a worker becomes ready soon after it starts to listen.
        pause = _FIRST_PAUSE
        while True:
            async with self._concurrency:
                healthy = await is_healthy(probe.address, probe.http_path)
            if healthy is not None and healthy != reported and await self._report(probe, healthy):
                reported = healthy
            pause = probe.interval if healthy else min(pause * _PAUSE_GROWTH, probe.interval)
            await asyncio.sleep(pause)

    async def _report(self, probe: Probe, healthy: bool) -> bool:
        """Sends a heartbeat to the controller, and returns whether it was recorded."""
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
    """Probes once: with an HTTP GET, or only a TCP connection if `http_path` is empty.

    Returns None if this machine lacks the resources to try, which says nothing about the worker.
    """
    host, _, port = address.rpartition(":")
    deadline = asyncio.get_running_loop().time() + TIMEOUT
    try:
        async with asyncio.timeout_at(deadline):
            reader, writer = await asyncio.open_connection(host.strip("[]"), int(port), limit=_MAX_RESPONSE_BYTES)
        try:
            # On loopback, the kernel may pick an unused target port as the source, so the socket connects to itself.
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
    """Returns the final HTTP status code, or 0 if the response is not HTTP."""
    while match := _STATUS_LINE.match(await reader.readline()):
        if (status := int(match[1])) >= 200:
            return status
        while (await reader.readline()).strip():  # Skips the headers of a 1xx response.
            pass
    return 0


async def _drain_response(reader: asyncio.StreamReader) -> None:
    """Reads the rest of the response. Closing early would put an error in the server's log at every probe."""
    with suppress(OSError, EOFError):
        async with asyncio.timeout(_DRAIN_TIMEOUT):
            await reader.readexactly(_MAX_RESPONSE_BYTES)
