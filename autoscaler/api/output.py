"""Splits workers' output into lines, and relays them to a pool's `on_output` callback."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from dataclasses import replace

from cachetools import LRUCache

from autoscaler.controller.resource_manager.client import ManagerClient
from autoscaler.model.errors import AutoscalerError
from autoscaler.model.protocol import LogChunk
from autoscaler.model.status import OutputLine

_LONGEST_LINE_BYTES = 1024 * 1024
_MAX_TRACKED_STREAMS = 100_000
_RECONNECT_DELAY = 0.2

log = logging.getLogger(__name__)


class LineSplitter:
    """Reassembles log chunks into lines, separately for each container's stdout and stderr."""

    def __init__(self) -> None:
        self._partial: dict[tuple[int, bool], tuple[str, bytes]] = {}

    def add(self, chunk: LogChunk) -> list[OutputLine]:
        """Returns the lines that the chunk completes. An overlong line is returned in pieces, to bound memory."""
        key = (chunk.container_id, chunk.stderr)
        *lines, rest = (self._partial.pop(key, ("", b""))[1] + chunk.data).split(b"\n")
        if rest and (chunk.last or len(rest) > _LONGEST_LINE_BYTES):
            lines.append(rest)
        elif rest:
            self._partial[key] = (chunk.worker, rest)
        return [_line(chunk.worker, line, chunk.stderr) for line in lines]

    def flush(self) -> list[OutputLine]:
        """Returns the remaining partial lines, which have no line end."""
        partial, self._partial = self._partial, {}
        return [_line(worker, data, stderr) for (_, stderr), (worker, data) in partial.items()]


def _line(worker: str, data: bytes, stderr: bool) -> OutputLine:
    return OutputLine(worker, data.removesuffix(b"\r").decode(errors="replace"), stderr)


class OutputRelay:
    """Passes every worker's lines to a callback, on its own thread. It reconnects if the manager restarts."""

    def __init__(self, manager: ManagerClient, application_id: str, callback: Callable[[OutputLine], object]) -> None:
        self._manager = manager
        self._application_id = application_id
        self._callback = callback
        self._splitter = LineSplitter()
        self._offsets: LRUCache[tuple[int, bool], int] = LRUCache(_MAX_TRACKED_STREAMS)
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, name="autoscaler-output", daemon=True)
        self._thread.start()

    def drain(self) -> None:
        """Waits until the last line has been delivered. Call it after the application has ended."""
        self.stop_reconnecting()
        if not self.is_current_thread():
            self._thread.join()

    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def stop_reconnecting(self) -> None:
        """Lets the thread end after at most one more connection attempt."""
        self._ending.set()

    def _run(self) -> None:
        last_try = False
        # If the pool stops during the delay, connect once more to deliver its last lines.
        while not self._relay() and not last_try:
            last_try = self._ending.wait(_RECONNECT_DELAY)
        self._deliver(self._splitter.flush())

    def _relay(self) -> bool:
        """Delivers lines from one log stream. Returns True if the stream ended, and False if it failed."""
        try:
            for chunk in self._manager.read_logs(self._application_id, 0, follow=True):
                self._deliver(self._splitter.add(self._trim_delivered(chunk)))
        except AutoscalerError:
            return False
        return True

    def _trim_delivered(self, chunk: LogChunk) -> LogChunk:
        """Drops the bytes that were already delivered, since a new stream replays each log from its start."""
        key = (chunk.container_id, chunk.stderr)
        new_bytes = max(0, chunk.end_offset - self._offsets.get(key, 0))
        if new_bytes:
            self._offsets[key] = chunk.end_offset
        return replace(chunk, data=chunk.data[max(0, len(chunk.data) - new_bytes) :])

    def _deliver(self, lines: list[OutputLine]) -> None:
        for line in lines:
            try:
                self._callback(line)
            except Exception:
                log.exception("on_output failed")
