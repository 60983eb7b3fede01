"""Streams one application's output from the backend's logs, at each reader's own pace."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Iterator
from typing import NamedTuple

from cachetools import FIFOCache

from autoscaler._util.tasks import spawn
from autoscaler.managers.backend import Backend, ContainerKey
from autoscaler.managers.server.applications import Application
from autoscaler.model.protocol import LogChunk

_CHUNK_BYTES = 256 * 1024
_REMEMBERED_ENDED = 10_000


class _Source(NamedTuple):
    worker: str
    ended: bool


class _Reader:
    def __init__(self, container_id: int) -> None:
        self.container_id = container_id
        self.unread: dict[int, _Source] = {}
        self.offsets: dict[tuple[int, bool], int] = {}
        self.wake = asyncio.Event()


class LogFeed:
    """Tracks which of an application's containers have output, and wakes the readers that follow them."""

    def __init__(self, backend: Backend, application: Application) -> None:
        self._backend = backend
        self._application = application
        self._writing: dict[int, _Source] = {}
        self._ended: FIFOCache[int, _Source] = FIFOCache(_REMEMBERED_ENDED)
        self._readers: set[_Reader] = set()

    def record_change(self, container_id: int, worker: str, *, ended: bool) -> None:
        """Records that a container has written output or has ended, and wakes its readers."""
        if not ended:
            source = self._writing[container_id] = _Source(worker, ended=False)
        elif written := self._writing.pop(container_id, None):
            source = self._ended[container_id] = _Source(written.worker, ended=True)
        else:
            source = None
        for reader in self._readers:
            if reader.container_id in (0, container_id):
                if source:
                    reader.unread[container_id] = source
                reader.wake.set()

    def wake_readers(self) -> None:
        for reader in self._readers:
            reader.wake.set()

    async def read(self, container_id: int, *, follow: bool) -> AsyncGenerator[LogChunk, None]:
        """Yields a container's output, or every container's if `container_id` is 0."""
        key = ContainerKey(self._application.id, container_id)
        await self._backend.fetch_output(key)
        reader = _Reader(container_id)
        if container_id:
            known = self._writing.get(container_id) or self._ended.get(container_id)
            reader.unread[container_id] = known or _Source("", ended=container_id not in self._application.live)
        else:
            reader.unread = dict(sorted({**self._ended, **self._writing}.items()))
        following = spawn(self._backend.follow_output(key), f"following the output of {key}") if follow else None
        if follow:
            self._readers.add(reader)
        try:
            while True:
                reader.wake.clear()
                while reader.unread:
                    for chunk in self._read_next(reader):
                        yield chunk
                if not follow or self._is_over(container_id):
                    return
                await reader.wake.wait()
        finally:
            self._readers.discard(reader)
            if following:
                following.cancel()

    def _is_over(self, container_id: int) -> bool:
        live = self._application.live
        return container_id not in live if container_id else self._application.ended and not live

    def _read_next(self, reader: _Reader) -> Iterator[LogChunk]:
        """Reads one chunk per stream of the container that has waited longest, so that none is starved."""
        container_id = next(iter(reader.unread))
        source = reader.unread.pop(container_id)
        key = ContainerKey(self._application.id, container_id)
        pieces = {
            stderr: self._backend.read_log(key, stderr, reader.offsets.get((container_id, stderr), 0), _CHUNK_BYTES)
            for stderr in (False, True)
        }
        drained = not any(piece.data for piece in pieces.values())
        if not drained:
            reader.unread[container_id] = source
        for stderr, piece in pieces.items():
            if piece.data:
                reader.offsets[container_id, stderr] = piece.next_offset
                yield LogChunk(container_id, source.worker, stderr, piece.data, end_offset=piece.next_offset)
            elif drained and source.ended and (offset := reader.offsets.pop((container_id, stderr), 0)):
                yield LogChunk(container_id, source.worker, stderr, b"", last=True, end_offset=offset)
