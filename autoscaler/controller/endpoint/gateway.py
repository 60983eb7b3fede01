"""The pool's one TCP port. It terminates TLS, and relays each connection to the Unix socket that its ALPN name picks.

The gateway reads no message. The servers behind it check the tokens, as they do for workers on this machine.
"""

from __future__ import annotations

import asyncio
import errno
import itertools
import logging
import socket
import ssl
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from autoscaler._util.tasks import cancel_all, spawn
from autoscaler._util.tcp import configure_connection
from autoscaler._util.worker_tls import TASK_PROTOCOL
from autoscaler.rpc.endpoints import socket_address

MOST_UNAUTHENTICATED = 128
SECONDS_TO_AUTHENTICATE = 30.0
"""From the accept, so it includes the TLS handshake."""
# At the limit, a connection of this age makes way for a new one. Idle peers then cannot lock workers out, and a burst
# of workers waits in the listener's queue.
_SECONDS_BEFORE_EVICTION = 1.0
# A worker speaks as soon as it has connected. At this pace a full queue of silent peers clears in a few seconds.
_SECONDS_BEFORE_EVICTION_IF_SILENT = 0.05
_ACCEPT_RETRY_SECONDS = 0.05
_READ_BYTES = 256 * 1024

log = logging.getLogger(__name__)


@dataclass
class _Unauthenticated:
    accepted_at: float
    relay: asyncio.Task[None]
    timeout: asyncio.TimerHandle
    is_silent: bool = True

    @property
    def evictable_at(self) -> float:
        return self.accepted_at + (_SECONDS_BEFORE_EVICTION_IF_SILENT if self.is_silent else _SECONDS_BEFORE_EVICTION)


class Gateway:
    """Serves `listener` on a thread of its own. `routes` maps each ALPN name to a socket, and `folder` is private."""

    def __init__(
        self, listener: socket.socket, context: ssl.SSLContext, routes: Mapping[str, Path], folder: Path
    ) -> None:
        self._listener = listener
        self._context = context
        self._routes = routes
        self._folder = folder
        self._unauthenticated: dict[str, _Unauthenticated] = {}
        """By the Unix address from which the connection is relayed."""
        self._relays: set[asyncio.Task[None]] = set()
        self._logged_errors: set[int | None] = set()
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.set_alpn_protocols(list(routes))
        context.num_tickets = 0  # A task worker takes any bytes that come during a command for a hang-up.
        listener.setblocking(False)
        self._loop = asyncio.SelectorEventLoop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="autoscaler-gateway", daemon=True)
        self._thread.start()

    def admit(self, peer: str) -> None:
        """Records that the connection from the Unix address `peer` has shown a valid token. Any thread may call it."""
        if peer in self._unauthenticated:
            with suppress(RuntimeError):  # The gateway has just closed.
                self._loop.call_soon_threadsafe(self._stop_counting, peer)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()
        self._loop.close()
        # A child that the driver has forked holds a copy of the listener, so closing it would not free the port.
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _run(self) -> None:
        self._loop.run_until_complete(self._serve())

    async def _serve(self) -> None:
        accepting = spawn(self._accept(), "Accepting workers' connections")
        await self._closing.wait()
        await cancel_all([accepting])
        await cancel_all(list(self._relays))

    async def _accept(self) -> None:
        numbers = itertools.count()
        while True:
            try:
                connected, _ = await self._loop.sock_accept(self._listener)
            except OSError as error:  # Out of descriptors, most likely. The worker waits in the queue.
                self._warn(error)
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                continue
            peer = socket_address(self._folder, f"{next(numbers)}.peer")
            relay = spawn(self._relay(connected, peer), "Relaying a worker's connection")
            self._relays.add(relay)
            relay.add_done_callback(self._relays.discard)
            timeout = self._loop.call_later(SECONDS_TO_AUTHENTICATE, relay.cancel)
            self._unauthenticated[peer] = _Unauthenticated(self._loop.time(), relay, timeout)
            await asyncio.sleep(0)  # An accept that is ready does not yield, and the relay must take over its socket.
            await self._make_room()

    async def _make_room(self) -> None:
        while len(self._unauthenticated) > MOST_UNAUTHENTICATED:
            first = min(self._unauthenticated.values(), key=lambda each: each.evictable_at)
            if (seconds := first.evictable_at - self._loop.time()) > 0:
                await asyncio.sleep(min(seconds, _ACCEPT_RETRY_SECONDS))
            else:
                await cancel_all([first.relay])

    def _warn(self, error: OSError) -> None:
        """Logs each fault of this machine once, since it recurs with every try. A peer's hang-up is no fault."""
        if not isinstance(error, ConnectionError) and error.errno not in self._logged_errors:
            self._logged_errors.add(error.errno)
            advice = "; raise `ulimit -n` to over three for each worker" if error.errno == errno.EMFILE else ""
            log.warning("Cannot accept a worker's connection: %s%s", error.strerror or error, advice)

    def _stop_counting(self, peer: str) -> None:
        if entry := self._unauthenticated.pop(peer, None):
            entry.timeout.cancel()

    async def _relay(self, connected: socket.socket, peer: str) -> None:
        with suppress(OSError), ExitStack() as cleanup:
            cleanup.callback(self._stop_counting, peer)
            await self._wait_for_bytes(connected)
            self._unauthenticated[peer].is_silent = False
            from_worker, to_worker = await self._handshake(connected)
            # Closing says goodbye, and aborting frees the socket without waiting for the peer to answer.
            cleanup.callback(to_worker.transport.abort)
            cleanup.callback(to_worker.close)
            protocol = to_worker.get_extra_info("ssl_object").selected_alpn_protocol()
            if protocol not in self._routes:
                return
            try:
                from_server, to_server = await self._connect(self._routes[protocol], peer)
            except OSError as error:
                self._warn(error)
                return
            # Closing would wait for a server that does not read. With no buffer, aborting loses nothing at a clean end.
            to_server.transport.set_write_buffer_limits(0)
            cleanup.callback(to_server.transport.abort)
            # The dispatcher speaks only after it has checked the token, and hangs up on a wrong one. A gRPC server
            # speaks first, so it calls `admit` instead.
            on_reply = (lambda: self._stop_counting(peer)) if protocol == TASK_PROTOCOL else None
            copies = [
                asyncio.create_task(_copy(from_worker, to_server)),
                asyncio.create_task(_copy(from_server, to_worker, on_reply)),
            ]
            try:
                await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
            finally:
                await cancel_all(copies)

    async def _wait_for_bytes(self, connected: socket.socket) -> None:
        """Waits until the peer speaks or hangs up. If cancelled it closes the socket, which no transport owns yet."""
        readable = asyncio.Event()
        with ExitStack() as on_failure:
            on_failure.enter_context(connected)
            try:
                # Without yielding, or a busy gateway could evict as silent a worker that spoke while it was queued.
                connected.recv(1, socket.MSG_PEEK)
            except BlockingIOError:
                self._loop.add_reader(connected, readable.set)
                await readable.wait()
            finally:
                self._loop.remove_reader(connected)
            on_failure.pop_all()

    async def _handshake(self, connected: socket.socket) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        with suppress(OSError):  # The peer has already gone, which the handshake finds too.
            configure_connection(connected)
        reader = asyncio.StreamReader(_READ_BYTES)
        transport, protocol = await self._loop.connect_accepted_socket(
            lambda: asyncio.StreamReaderProtocol(reader), connected, ssl=self._context
        )
        return reader, asyncio.StreamWriter(transport, protocol, reader, self._loop)

    async def _connect(self, server: Path, peer: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Connects from the address `peer`, by which the server can name this connection to `admit`."""
        with ExitStack() as on_failure:
            client = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            client.setblocking(False)
            path = Path(peer.removeprefix("unix:"))
            path.unlink(missing_ok=True)  # A crash may have left it.
            client.bind(str(path))
            path.unlink()  # The socket keeps its name.
            while True:
                # A full queue fails at once on a Unix socket, which asyncio would take for a connection in progress.
                with suppress(BlockingIOError):
                    client.connect(str(server))
                    break
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
            on_failure.pop_all()
        return await asyncio.open_unix_connection(sock=client, limit=_READ_BYTES)


async def _copy(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, on_data: Callable[[], None] | None = None
) -> None:
    """Copies until either end closes. It reads no faster than the other end takes the bytes."""
    with suppress(OSError):
        while data := await reader.read(_READ_BYTES):
            if on_data:
                on_data()
            writer.write(data)
            await writer.drain()
