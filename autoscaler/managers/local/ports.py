"""Picks loopback ports for containers."""

from __future__ import annotations

import errno
import os
import socket

from autoscaler.managers.backend import ContainerKey

LOOPBACK = "127.0.0.1"
_TRIES = 100


class Ports:
    def __init__(self) -> None:
        self._ports: dict[ContainerKey, int] = {}
        self._taken: set[int] = set()

    def take(self, key: ContainerKey) -> int:
        """Returns a port that is free now, and that no other live container was given."""
        for _ in range(_TRIES):
            with socket.socket() as trial:
                trial.bind((LOOPBACK, 0))
                port: int = trial.getsockname()[1]
            # The kernel may offer the same port again until its worker has bound it.
            if port not in self._taken:
                self._ports[key] = port
                self._taken.add(port)
                return port
        raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))

    def release(self, key: ContainerKey) -> None:
        self._taken.discard(self._ports.pop(key, 0))
