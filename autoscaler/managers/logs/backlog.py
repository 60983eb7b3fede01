"""Holds output for one reader until it takes it, whatever happens to the log files meanwhile."""

from __future__ import annotations

import asyncio
import marshal
import os
import tempfile
from collections import deque
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from typing import IO, NamedTuple

from autoscaler.model.protocol import LogChunk

CHUNK_BYTES = 256 * 1024
BLOCK_BYTES = 4 << 20
"""The size at which the chunks in memory are written to a file."""
FILE_BYTES = 128 << 20
MOST_FILE_BYTES = 1 << 30
"""The size of the files at which writers must wait."""
MOST_MEMORY_BYTES = 64 << 20
"""The size in memory beyond which output is dropped. It comes from containers that have ended, and so cannot wait."""

_CHUNK_OVERHEAD_BYTES = 400


@dataclass(slots=True)
class _GrowingChunk:
    latest: LogChunk
    """The last piece that was added, without its data."""
    data: bytearray

    def freeze(self) -> LogChunk:
        return replace(self.latest, data=bytes(self.data))


class _Block(NamedTuple):
    file: IO[bytes]
    offset: int
    size: int


class Backlog:
    """A queue of chunks. It overflows from memory into files that have no name, so that no cleaner can remove them."""

    def __init__(self, folder: str) -> None:
        """The files are made in `folder`, or else in the system's temporary folder."""
        self.wake = asyncio.Event()
        self._folders = (folder or None, None)
        # From oldest to newest, the queue is: `_loaded`, `_blocks`, `_recent`.
        self._loaded: deque[LogChunk] = deque()
        self._blocks: deque[_Block] = deque()
        self._recent: deque[_GrowingChunk] = deque()
        self._growing: dict[tuple[int, bool], _GrowingChunk] = {}
        self._memory_bytes = 0
        self._file_bytes = 0
        self._spill_at = BLOCK_BYTES
        self._disk_error = ""
        self._loss = ""
        self._room: asyncio.Future[None] | None = None

    def __bool__(self) -> bool:
        return bool(self._loss or self._loaded or self._blocks or self._recent)

    def put(self, chunk: LogChunk) -> asyncio.Future[None] | None:
        """Adds a chunk. If the backlog is now full, it returns a future that is done once there is room."""
        if self._memory_bytes > MOST_MEMORY_BYTES:
            self._loss = f"its reader was too far behind, and the disk took no more ({self._disk_error})"
        else:
            self._append(chunk)
            if self._memory_bytes >= self._spill_at:
                self._spill()
        self.wake.set()
        if self._is_full() and not self._room:
            self._room = asyncio.get_running_loop().create_future()
        return self._room

    def take(self) -> LogChunk:
        """Removes the oldest chunk. The backlog must not be empty."""
        if self._blocks and not self._loaded:
            self._load()
        if self._loss:
            chunk, self._loss = LogChunk(0, "", False, b"", loss=self._loss), ""
        elif self._loaded:
            chunk = self._loaded.popleft()
        else:
            oldest = self._recent.popleft()
            chunk = oldest.freeze()
            if self._growing.get(stream := (chunk.container_id, chunk.stderr)) is oldest:
                del self._growing[stream]
            self._memory_bytes -= len(chunk.data) + _CHUNK_OVERHEAD_BYTES
            self._spill_at = min(self._spill_at, self._memory_bytes + BLOCK_BYTES)
        if not self._is_full():
            self._release_writers()
        return chunk

    def close(self) -> None:
        while self._blocks:
            self._blocks.pop().file.close()
        self._release_writers()

    def _is_full(self) -> bool:
        return self._memory_bytes >= BLOCK_BYTES or self._file_bytes >= MOST_FILE_BYTES

    def _release_writers(self) -> None:
        if self._room:
            self._room.set_result(None)
            self._room = None

    def _append(self, chunk: LogChunk) -> None:
        """Joins the chunk to its stream's previous one if it can, so that many short lines cost one message."""
        stream, header = (chunk.container_id, chunk.stderr), replace(chunk, data=b"")
        previous = self._growing.get(stream)
        if previous and len(previous.data) < CHUNK_BYTES and _continues(previous.latest, chunk):
            previous.latest = header
            previous.data += chunk.data
        else:
            self._growing[stream] = _GrowingChunk(header, bytearray(chunk.data))
            self._recent.append(self._growing[stream])
            self._memory_bytes += _CHUNK_OVERHEAD_BYTES
        self._memory_bytes += len(chunk.data)

    def _spill(self) -> None:
        data = marshal.dumps([astuple(each.freeze()) for each in self._recent])
        if block := self._write(data):
            self._blocks.append(block)
            self._file_bytes += block.size
            self._recent.clear()
            self._growing.clear()
            self._memory_bytes = 0
        self._spill_at = self._memory_bytes + BLOCK_BYTES

    def _write(self, data: bytes) -> _Block | None:
        if self._blocks and (last := self._blocks[-1]).offset + last.size < FILE_BYTES:
            with suppress(OSError):
                return _write_block(last.file, last.offset + last.size, data)
        for folder in self._folders:
            file = None
            try:
                file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
                return _write_block(file, 0, data)
            except OSError as error:
                self._disk_error = error.strerror or str(error)
                if file:
                    file.close()
        return None

    def _load(self) -> None:
        file, offset, size = self._blocks.popleft()
        self._file_bytes -= size
        try:
            self._loaded.extend(LogChunk(*fields) for fields in marshal.loads(os.pread(file.fileno(), size, offset)))
        except (OSError, EOFError, ValueError) as error:
            self._loss = f"it could not be read back from the disk ({error})"
        if not (self._blocks and self._blocks[0].file is file):
            file.close()


def _continues(previous: LogChunk, chunk: LogChunk) -> bool:
    return previous.end_offset == chunk.end_offset - len(chunk.data) and not previous.loss


def _write_block(file: IO[bytes], offset: int, data: bytes) -> _Block:
    written = 0
    try:
        while written < len(data):
            written += os.pwrite(file.fileno(), memoryview(data)[written:], offset + written)
    except OSError:
        file.truncate(offset)  # Workers may need the space.
        raise
    return _Block(file, offset, written)
