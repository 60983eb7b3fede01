"""Socket options for both ends of a worker's connection to its pool."""

from __future__ import annotations

import socket

# A silent peer is given up after about two minutes. TCP_KEEPALIVE is macOS's name for TCP_KEEPIDLE.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 9}


def configure_connection(connected: socket.socket) -> None:
    """Sends small messages at once, and turns on keepalive, which finds a dead peer and keeps a NAT's entry."""
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
