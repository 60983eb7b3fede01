"""A worker's blocking connection to its driver."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence

from autoscaler.tasks.wire import HEADER, VERSION, Kind

_LARGEST_JOINED_BYTES = 64 * 1024


class DriverGone(Exception):
    """The driver has closed the connection, because it has no more work for this worker or has ended."""


class Channel:
    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._reader = connected.makefile("rb")

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, kind: Kind, pieces: Sequence[bytes] = (), number: int = 0) -> None:
        length = sum(map(len, pieces))
        pieces = [HEADER.pack(kind, number, length), *pieces]
        try:
            for piece in [b"".join(pieces)] if length <= _LARGEST_JOINED_BYTES else pieces:
                self._socket.sendall(piece)
        except ConnectionError:
            raise DriverGone from None

    def receive(self) -> tuple[int, bytes]:
        """Waits for the next message, and returns its kind and body."""
        kind, _, length = HEADER.unpack(self._read(HEADER.size))
        return kind, self._read(length)

    def _read(self, length: int) -> bytes:
        try:
            data = self._reader.read(length)
        except ConnectionError:
            raise DriverGone from None
        if len(data) < length:
            raise DriverGone
        return data


def connect() -> Channel:
    """Connects to the driver that the environment names, and presents the token of this attempt.

    The token is removed from the environment, so that tasks do not inherit it.
    """
    connected = socket.socket(socket.AF_UNIX)
    connected.connect(os.environ["AUTOSCALER_TASK_SOCKET"])
    channel = Channel(connected)
    channel.send(Kind.HELLO, [os.environ.pop("AUTOSCALER_TOKEN").encode()], VERSION)
    return channel
