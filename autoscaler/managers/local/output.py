"""Reads a container's stdout or stderr from its pipe."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable

from autoscaler.managers.local.memory.kernel_files import KIB, MIB
from autoscaler.managers.tails import OutputTail

_READ_SIZE = 64 * KIB
_LARGEST_PIPE = MIB


class Output:
    """Owns a pipe's read end, passes its data to `on_data`, and keeps its tail.

    It reads once per event-loop iteration, so a worker with heavy output blocks on its own pipe and delays no other.
    If `on_data` returns a future, it reads no more until that is done.
    """

    def __init__(self, descriptor: int, on_data: Callable[[bytes], asyncio.Future[None] | None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._descriptor: int | None = descriptor
        self._on_data = on_data
        self.tail = OutputTail()
        try:
            os.set_blocking(descriptor, False)
            self._loop.add_reader(descriptor, self._read)
        except BaseException:
            os.close(descriptor)
            raise

    def finish(self) -> None:
        """Reads what is buffered, and closes. It does not wait for EOF, as an outside process may hold the pipe."""
        for _ in range(_LARGEST_PIPE // _READ_SIZE):
            if not self._read():
                break
        self.close()

    def _read(self) -> bool:
        if self._descriptor is None:
            return False
        try:
            data = os.read(self._descriptor, _READ_SIZE)
        except BlockingIOError:
            return False
        if data:
            self.tail.add(data)
            if room := self._on_data(data):
                self._loop.remove_reader(self._descriptor)
                room.add_done_callback(self._resume)
        else:
            self.close()
        return bool(data)

    def _resume(self, room: object) -> None:
        if self._descriptor is not None:
            self._loop.add_reader(self._descriptor, self._read)

    def close(self) -> None:
        if self._descriptor is not None:
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None
