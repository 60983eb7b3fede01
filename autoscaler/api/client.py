"""Clients of a running service, with the methods of a pool."""

from __future__ import annotations

import os
from asyncio import wrap_future
from pathlib import Path
from typing import Self

from autoscaler.api import arguments
from autoscaler.api.async_methods import AsyncControls
from autoscaler.api.methods import Controls
from autoscaler.api.transport.base import Transport
from autoscaler.api.transport.grpc import GrpcTransport, control_address
from autoscaler.model.endpoint import Endpoint
from autoscaler.model.errors import InvalidInput

StrPath = str | os.PathLike[str]


class _ClientBase:
    def __init__(
        self,
        address: str | None = None,
        *,
        state_dir: StrPath | None = None,
        token: str | None = None,
        token_file: StrPath | None = None,
        tls: bool = False,
        ca_file: StrPath | None = None,
        cert_file: StrPath | None = None,
        key_file: StrPath | None = None,
        retry_for: float | str = 10,
    ) -> None:
        """Give the service's `address` ("HOST:PORT" or "unix:PATH"), or its `state_dir`. It connects when first used.

        The defaults are AUTOSCALER_ADDRESS or AUTOSCALER_STATE_DIR, and AUTOSCALER_TOKEN. A call is tried again
        while the service has been unreachable for less than `retry_for`.
        """
        files = [os.fspath(path or "") for path in (token_file, ca_file, cert_file, key_file)]
        token = token or os.environ.get("AUTOSCALER_TOKEN", "")
        endpoint = Endpoint(_address(address, state_dir), token, files[0], files[1], files[2], files[3], tls)
        self._grpc = GrpcTransport(endpoint, arguments.timeout(retry_for) or 0)


def _address(address: str | None, state_dir: StrPath | None) -> str:
    if not address and not state_dir:
        address = os.environ.get("AUTOSCALER_ADDRESS")
        state_dir = None if address else os.environ.get("AUTOSCALER_STATE_DIR")
    if address and not isinstance(address, str):
        raise InvalidInput("an address is HOST:PORT or unix:PATH; give a folder as state_dir")
    if address and not state_dir:
        return address
    if state_dir and not address:
        return control_address(Path(state_dir))
    raise InvalidInput("give either the service's address or its state folder")


class Client(_ClientBase, Controls):
    """Leaving its `with` block closes the connection, and leaves the pool running."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._grpc.close()

    def stop(self) -> None:
        """Ends the workers, the manager if the service started it, and the service."""
        self._grpc.stop().result()

    def _transport(self) -> Transport:
        return self._grpc


class AsyncClient(_ClientBase, AsyncControls):
    """`Client` for asyncio programs."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._grpc.close()

    async def stop(self) -> None:
        await wrap_future(self._grpc.stop())

    async def _transport(self) -> Transport:
        return self._grpc
