"""Streams one application's output from the backend, at each reader's own pace."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cachetools import FIFOCache

from autoscaler._util.tasks import spawn
from autoscaler.managers.backend import Backend, ContainerKey
from autoscaler.managers.logs.backlog import CHUNK_BYTES, Backlog
from autoscaler.managers.server.applications import Application
from autoscaler.model.protocol import LogChunk

_REMEMBERED_ENDED = 10_000
_TIME_FOR_A_RELAY_TO_CONNECT = 60.0
_MANAGER_REPLACED = "the manager ended before it had sent everything"


@dataclass(slots=True)
class _Source:
    worker: str
    ended: bool
    written: list[int] = field(default_factory=lambda: [0, 0])
    """The lengths of stdout and stderr."""
    logged: list[int] = field(default_factory=lambda: [0, 0])
    """Their lengths up to the first write that the log lacks, after which the log's offsets are not the stream's."""


class _Subscription(NamedTuple):
    """All the output for one relay: that which was written before it began, and that which has been held since."""

    earlier: dict[int, _Source]
    backlog: Backlog


class _Reader:
    def __init__(self, container_id: int) -> None:
        self.container_id = container_id
        self.unread: dict[int, _Source] = {}
        self.offsets: dict[tuple[int, bool], int] = {}
        self.wake = asyncio.Event()


class LogFeed:
    """Tracks which of an application's containers have output, and wakes the readers that follow them."""

    def __init__(self, backend: Backend, application: Application, log_folder: Callable[[], str]) -> None:
        self._log_folder = log_folder
        self._backend = backend
        self._application = application
        self._writing: dict[int, _Source] = {}
        self._ended: FIFOCache[int, _Source] = FIFOCache(_REMEMBERED_ENDED)
        self._readers: set[_Reader] = set()
        self._backlogs: list[Backlog] = []
        self._expected: _Subscription | None = None
        self._relay_epoch = 0
        self._has_relayed = False

    @property
    def is_relaying(self) -> bool:
        return len(self._backlogs) > (self._expected is not None)

    def record_output(self, container_id: int, worker: str) -> asyncio.Future[None] | None:
        """Passes a container's latest write to the readers. Returns a future if it should wait for one of them."""
        stderr, data, is_logged, loss = self._backend.take_new_output(ContainerKey(self._application.id, container_id))
        source = self._writing.get(container_id) or self._writing.setdefault(container_id, _Source(worker, ended=False))
        start = source.written[stderr]
        source.written[stderr] += len(data)
        if is_logged and source.logged[stderr] == start:
            source.logged[stderr] += len(data)
        self._mark_unread(container_id, source)
        room = None
        for backlog in self._backlogs:
            if loss:
                backlog.put(LogChunk(container_id, worker, stderr, b"", end_offset=start, loss=loss))
            for at in range(0, len(data), CHUNK_BYTES):
                piece = data[at : at + CHUNK_BYTES]
                room = (
                    backlog.put(LogChunk(container_id, worker, stderr, piece, False, start + at + len(piece))) or room
                )
        return room

    def record_end(self, container_id: int) -> None:
        if source := self._writing.pop(container_id, None):
            source = self._ended[container_id] = replace(source, ended=True)
            for backlog in self._backlogs:
                for chunk in _last_chunks(container_id, source):
                    backlog.put(chunk)
        self._mark_unread(container_id, source)

    def _mark_unread(self, container_id: int, source: _Source | None) -> None:
        for reader in self._readers:
            if reader.container_id in (0, container_id):
                if source:
                    reader.unread[container_id] = source
                reader.wake.set()

    def wake_readers(self) -> None:
        for reader in self._readers:
            reader.wake.set()
        for backlog in self._backlogs:
            backlog.wake.set()

    def expect_relay(self, epoch: int) -> None:
        """Starts holding output for a controller's relay, since containers may write before that connects."""
        if epoch != self._relay_epoch:
            self._relay_epoch = epoch
            self._stop_expecting(self._expected)
            self._expected = self._subscribe()
            asyncio.get_running_loop().call_later(_TIME_FOR_A_RELAY_TO_CONNECT, self._stop_expecting, self._expected)

    async def relay(self, *, was_behind: bool) -> AsyncGenerator[LogChunk, None]:
        """Yields what the logs have kept, and then all new output until the application is over."""
        (earlier, backlog), self._expected = self._expected or self._subscribe(), None
        is_first, self._has_relayed = not self._has_relayed, True
        key = ContainerKey(self._application.id, 0)
        following = spawn(self._backend.follow_output(key), f"following the output of {key}")
        try:
            if was_behind:
                yield LogChunk(0, "", False, b"", loss=_MANAGER_REPLACED if is_first else "", more=not is_first)
            while earlier:
                container_id, source = earlier.popitem()
                for chunk in self._replay(container_id, source):
                    yield replace(chunk, more=True)
            is_told_of_more = True
            while backlog or not self._is_over(0):
                backlog.wake.clear()
                if backlog or is_told_of_more:
                    chunk = backlog.take() if backlog else LogChunk(0, "", False, b"")
                    is_told_of_more = bool(backlog)
                    yield replace(chunk, more=is_told_of_more)
                else:
                    await backlog.wake.wait()
        finally:
            following.cancel()
            self._unsubscribe(backlog)

    def _subscribe(self) -> _Subscription:
        newest_first = sorted({**self._ended, **self._writing}.items(), reverse=True)
        earlier = {key: replace(each, written=[*each.written], logged=[*each.logged]) for key, each in newest_first}
        self._backlogs.append(Backlog(self._log_folder()))
        return _Subscription(earlier, self._backlogs[-1])

    def _unsubscribe(self, backlog: Backlog) -> None:
        self._backlogs.remove(backlog)
        backlog.close()

    def _stop_expecting(self, subscription: _Subscription | None) -> None:
        if subscription and subscription is self._expected:
            self._expected = None
            self._unsubscribe(subscription.backlog)

    def _replay(self, container_id: int, source: _Source) -> Iterator[LogChunk]:
        """Yields what a container's logs have, and then each stream's length, from which a reader can tell a gap."""
        key = ContainerKey(self._application.id, container_id)
        for stderr in (False, True):
            offset, end = 0, source.logged[stderr]
            while offset < end:
                data, offset = self._backend.read_log(key, stderr, offset, min(CHUNK_BYTES, end - offset))
                if not data or offset > end:
                    break
                yield LogChunk(container_id, source.worker, stderr, data, end_offset=offset)
        yield from _last_chunks(container_id, source)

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
            stderr: self._backend.read_log(key, stderr, reader.offsets.get((container_id, stderr), 0), CHUNK_BYTES)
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


def _last_chunks(container_id: int, source: _Source) -> Iterator[LogChunk]:
    for stderr in (False, True):
        if length := source.written[stderr]:
            is_incomplete = source.logged[stderr] < length
            yield LogChunk(container_id, source.worker, stderr, b"", source.ended, length, log_incomplete=is_incomplete)
