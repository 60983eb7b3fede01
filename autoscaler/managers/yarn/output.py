"""Reads a container's output from its NodeManager's web service."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import urlencode

from autoscaler.managers.cluster.driver import Output
from autoscaler.managers.yarn.hadoop.jvm import Java, as_user, hadoop, implement, java
from autoscaler.managers.yarn.hadoop.master import Grant
from autoscaler.managers.yarn.hadoop.resource_manager import ResourceManager

_FIRST_READ_BYTES = 64 * 1024
_TIMEOUT_MS = 4000
_HEADER = re.compile(rb"^LogLength: ?(\d+)\nLogContents:\n", re.MULTILINE)


class Tail(NamedTuple):
    """The last bytes of a log file, and the file's whole length."""

    data: bytes
    file_length: int


def parse_tail(body: bytes, size: int) -> Tail:
    """Extracts the file's last `size` bytes from the header and footer that the NodeManager wraps them in."""
    header = _HEADER.search(body)
    if not header:
        raise OSError("its NodeManager's answer holds no log")
    length = int(header[1])
    return Tail(body[header.end() : header.end() + min(size, length)], length)


def read_from(offset: int, most: int, tail: Callable[[int], Tail]) -> Output:
    """Returns at most the last `most` bytes after `offset`.

    The NodeManager reads only from the end of a file, which may be growing, so this asks for longer tails until one
    reaches back far enough.
    """
    size = min(_FIRST_READ_BYTES, most)
    while True:
        data, length = tail(size)
        new = length - offset
        if new <= 0:
            return Output(b"", str(offset))
        if new <= size or size == most:
            return Output(data[-new:], str(length))
        size = min(2 * new, most)


class OutputReader:
    """An HTTP client for NodeManagers' logs, with Hadoop's TLS and Kerberos settings. Its methods block."""

    def __init__(self, manager: ResourceManager) -> None:
        self._manager = manager
        self._uses_tls = bool(hadoop("yarn.conf.YarnConfiguration").useHttps(manager.configuration))
        self._tls: Java = None
        self._lock = threading.Lock()

    def read(self, grant: Grant, stderr: bool, cursor: str, most: int) -> Output:
        return read_from(int(cursor or 0), most, lambda size: self._tail(grant, stderr, size))

    def close(self) -> None:
        if self._tls is not None:
            self._tls.destroy()

    def _tail(self, grant: Grant, stderr: bool, size: int) -> Tail:
        path = f"ws/v1/node/containers/{grant.id}/logs/{'stderr' if stderr else 'stdout'}"
        query = urlencode({"size": -size, "user.name": self._manager.login.name})
        url = java("net.URL")(f"{'https' if self._uses_tls else 'http'}://{grant.web_address}/{path}?{query}")
        connection = self._open(url)
        try:
            status = connection.getResponseCode()
            if status == 404:  # The container has no log file yet, or never started.
                return Tail(b"", 0)
            if status != 200:
                raise OSError(f"its NodeManager at {grant.web_address} answered HTTP {status}")
            return parse_tail(bytes(connection.getInputStream().readAllBytes()), size)
        finally:
            connection.disconnect()

    def _open(self, url: Java) -> Java:
        if not self._manager.login.uses_kerberos:
            return self._configure(url.openConnection())
        package = "security.authentication.client"
        configurator = implement(hadoop(f"{package}.ConnectionConfigurator"), configure=self._configure)
        opener = hadoop(f"{package}.AuthenticatedURL")(None, configurator)
        token = hadoop(f"{package}.AuthenticatedURL$Token")()
        return as_user(self._manager.login.user, lambda: opener.openConnection(url, token))

    def _configure(self, connection: Java) -> Java:
        connection.setConnectTimeout(_TIMEOUT_MS)
        connection.setReadTimeout(_TIMEOUT_MS)
        if not self._uses_tls:
            return connection
        with self._lock:
            if self._tls is None:
                factory = hadoop("security.ssl.SSLFactory")
                tls = factory(factory.Mode.CLIENT, self._manager.configuration)
                tls.init()
                self._tls = tls
        return self._tls.configure(connection)
