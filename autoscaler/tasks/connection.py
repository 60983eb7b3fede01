"""The driver's end of a connection to a worker. It never blocks, so that one worker cannot delay the others."""

from __future__ import annotations

import selectors
import socket
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from autoscaler.tasks.wire import HEADER, Kind, Message

_READ_BYTES = 64 * 1024
_LARGEST_UNAUTHENTICATED_BYTES = 1024
# A driver may have restored SIGPIPE, which a dead worker must not raise in it.
_SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)


class Connection:
    """Reads and writes whole messages. It registers itself with the selector, as the key's data."""

    def __init__(self, connected: socket.socket, selector: selectors.BaseSelector) -> None:
        self.is_open = True
        self.largest_body_bytes = _LARGEST_UNAUTHENTICATED_BYTES
        """A longer message closes the connection before any memory is set aside for it."""
        self.has_dropped_data = False
        """Whether the worker ended before it had read all that it was sent."""
        self.function: object = None
        """The pickled function that the worker was last sent."""
        self.memory_mb = 0
        """The size for which the worker was last sent its commands' variables."""
        self._socket = connected
        self._selector = selector
        self._unsent: deque[memoryview] = deque()
        self._partial_header = b""
        self._partial: Message | None = None
        self._unfilled = memoryview(b"")
        connected.setblocking(False)
        selector.register(connected, selectors.EVENT_READ, self)

    def send(self, kind: Kind, pieces: Sequence[bytes] = ()) -> None:
        """Sends a message, or queues what the socket cannot take yet. A closed connection drops it."""
        if not self.is_open:
            return
        length, was_waiting = sum(map(len, pieces)), bool(self._unsent)
        pieces = [HEADER.pack(kind, 0, length), *pieces]
        self._unsent.extend(map(memoryview, [b"".join(pieces)] if length <= _READ_BYTES else pieces))
        if not was_waiting and not self._write():
            self._selector.modify(self._socket, selectors.EVENT_READ | selectors.EVENT_WRITE, self)

    def resume_sending(self) -> None:
        if self.is_open and self._write():
            self._selector.modify(self._socket, selectors.EVENT_READ, self)

    def _write(self) -> bool:
        """Returns whether nothing is left to send."""
        unsent = self._unsent
        try:
            while unsent:
                sent = self._socket.send(unsent[0], _SEND_FLAGS)
                if sent == len(unsent[0]):
                    unsent.popleft()
                else:
                    unsent[0] = unsent[0][sent:]
        except BlockingIOError:
            return False
        except OSError:  # The worker has gone. Reading finds that too, after any message that it sent first.
            self.has_dropped_data = True
            unsent.clear()
        return True

    def receive(self) -> list[Message] | None:
        """Reads once, and returns the messages that this completes. Returns None if there was nothing to read."""
        if not self.is_open:
            return None
        try:
            if self._partial:
                if count := self._socket.recv_into(self._unfilled):
                    return self._fill(count)
            elif data := self._socket.recv(_READ_BYTES):
                return self._split(self._partial_header + data)
        except BlockingIOError:
            return None
        except OSError:
            self.has_dropped_data = True
        self.close()
        return None

    def _fill(self, count: int) -> list[Message]:
        self._unfilled = self._unfilled[count:]
        if self._unfilled or not self._partial:
            return []
        message, self._partial, self._unfilled = self._partial, None, memoryview(b"")
        return [message]

    def _split(self, data: bytes) -> list[Message]:
        messages, start = [], 0
        while len(data) - start >= HEADER.size:
            kind, number, length = HEADER.unpack_from(data, start)
            if length > self.largest_body_bytes:
                self.close()
                break
            body = data[start + HEADER.size : (start := start + HEADER.size + length)]
            if len(body) == length:
                messages.append(Message(kind, number, body))
            else:
                whole = bytearray(length)
                whole[: len(body)] = body
                self._partial, self._unfilled = Message(kind, number, whole), memoryview(whole)[len(body) :]
        self._partial_header = data[start:]
        return messages

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._selector.unregister(self._socket)
            # A child that the driver has forked holds a copy, so closing alone would not reach the worker.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
            self._unsent.clear()
            self.function = self._partial = None
            self._unfilled = memoryview(b"")
