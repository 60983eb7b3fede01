"""Prints spooled outputs on a thread of its own, so that a slow reader delays no task."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from itertools import chain
from queue import SimpleQueue
from typing import Protocol

from autoscaler.tasks.map.spool import Spool


class Destination(Protocol):
    """Where output goes. Its methods may block."""

    def write(self, chunks: Iterator[bytes], *, stderr: bool) -> None:
        """Writes one stream of one output, with nothing else in between."""

    def file_size(self) -> int | None:
        """Returns the size of the file that stdout goes to, or None if it goes to no regular file."""

    def read_back(self, offset: int, length: int) -> bytes | None:
        """Reads from that file. Returns None if there is none, or it cannot be read."""


class Printer:
    def __init__(self, spool: Spool, destination: Destination, on_error: Callable[[Exception], None]) -> None:
        """First completes an output of which an earlier run has left a part in the same file."""
        self._spool = spool
        self._destination = destination
        self._on_error = on_error
        self._queue: SimpleQueue[int | None] = SimpleQueue()
        self._ended = threading.Event()
        interrupted = spool.interrupted_printing()
        if interrupted and (rest := self._unwritten_part(*interrupted)):
            destination.write(rest, stderr=False)
            spool.delete(interrupted[0])
        threading.Thread(target=self._run, name="autoscaler-printer", daemon=True).start()

    def add(self, output_id: int) -> None:
        self._queue.put(output_id)

    def drain(self) -> None:
        """Waits until all that was added has been printed, or printing has failed."""
        self._queue.put(None)
        self._ended.wait()

    def _run(self) -> None:
        try:
            while output_id := self._queue.get():
                self._print(output_id)
        except Exception as error:
            self._on_error(error)
        finally:
            self._ended.set()

    def _print(self, output_id: int) -> None:
        self._destination.write(self._spool.read(output_id, stderr=True), stderr=True)
        self._spool.begin_printing(output_id, self._destination.file_size())
        self._destination.write(self._spool.read(output_id, stderr=False), stderr=False)
        self._spool.delete(output_id)

    def _unwritten_part(self, output_id: int, offset: int) -> Iterator[bytes] | None:
        """Returns the rest of an output whose beginning the file holds at `offset`, or None if it holds no such."""
        chunks, start = self._spool.read(output_id, stderr=False), offset
        for chunk in chunks:
            written = self._destination.read_back(offset, len(chunk))
            if written is None or not chunk.startswith(written) or offset + len(written) == start:
                return None
            if len(written) < len(chunk):
                return chain([chunk[len(written) :]], chunks)
            offset += len(chunk)
        return chunks
