"""A worker's blocking connection to its driver."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack

from autoscaler._util.tcp import configure_connection
from autoscaler._util.worker_tls import TASK_PROTOCOL, pool_certificate
from autoscaler.tasks.wire import HEADER, VERSION, Kind

_LARGEST_JOINED_BYTES = 64 * 1024
_SECONDS_TO_CONNECT = 15.0
_SECONDS_PER_TRY = 10.0
_RETRY_SECONDS = 0.5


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
        except OSError:
            raise DriverGone from None

    def wait_for_reply(self) -> None:
        """Waits until there is something to receive, and raises `OSError` if the connection ends first."""
        if not self._reader.peek(1):
            raise ConnectionError("the connection was closed")

    def receive(self) -> tuple[int, bytes]:
        """Waits for the next message, and returns its kind and body."""
        kind, _, length = HEADER.unpack(self._read(HEADER.size))
        return kind, self._read(length)

    def _read(self, length: int) -> bytes:
        try:
            data = self._reader.read(length)
        except OSError:
            raise DriverGone from None
        if len(data) < length:
            raise DriverGone
        return data


def connect() -> Channel:
    """Connects to the driver that the environment names, and presents the token of this attempt.

    The token is removed from the environment, so that tasks do not inherit it.
    """
    token = os.environ.pop("AUTOSCALER_TOKEN").encode()
    path = os.environ.get("AUTOSCALER_TASK_SOCKET")
    address = path or os.environ["AUTOSCALER_ADDRESS"]
    # A new container's network may take a moment to work. The retry is by hand, since tenacity is slow to import.
    deadline = time.monotonic() + (0 if path else _SECONDS_TO_CONNECT)
    while True:
        try:
            with ExitStack() as on_failure:
                connected = on_failure.enter_context(_connect_unix(path) if path else _connect_tls(address))
                channel = Channel(connected)
                connected.sendall(HEADER.pack(Kind.HELLO, VERSION, len(token)) + token)
                if not path:  # A crowded gateway may still drop a connection that is not yet authenticated.
                    channel.wait_for_reply()
                on_failure.pop_all()
                return channel
        except OSError as error:
            if time.monotonic() >= deadline:
                advice = "set `advertise` to an address of the driver that its workers can reach"
                raise ConnectionError(f"{address}: {error.strerror or error}; {advice}") from None
        time.sleep(_RETRY_SECONDS)


def _connect_unix(path: str) -> socket.socket:
    connected = socket.socket(socket.AF_UNIX)
    connected.connect(path)
    return connected


def _connect_tls(address: str) -> socket.socket:
    """Connects directly, whatever proxy the environment names, and trusts only the pool's certificate."""
    import ssl  # Workers on the driver's machine start sooner without it.

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if certificate := pool_certificate(address):
        context.load_verify_locations(cadata=certificate)
    context.set_alpn_protocols([TASK_PROTOCOL])
    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    with socket.create_connection((host, int(port)), _SECONDS_PER_TRY) as plain:
        configure_connection(plain)
        connected = context.wrap_socket(plain, server_hostname=host)
    connected.settimeout(None)
    return connected
