"""Serves a backend for as long as a block runs."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from autoscaler.core.manager_settings import Endpoint
from autoscaler.managers.backend import Backend
from autoscaler.managers.front import Front
from autoscaler.v1.resource_manager_pb2 import DESCRIPTOR
from autoscaler.v1.resource_manager_pb2_grpc import add_ResourceManagerServiceServicer_to_server
from autoscaler.wire.server import create_server, stop_server

LONGEST_GRACE_AT_SHUTDOWN = 3.0
_TIME_TO_DIE = 10.0
_TIME_TO_REPORT = 0.1


class RunningManager(NamedTuple):
    front: Front
    address: str


@asynccontextmanager
async def serving(
    backend: Backend, endpoint: Endpoint, *, introspection: bool = False
) -> AsyncIterator[RunningManager]:
    """Every container is ended on the way out."""
    server, address = create_server(endpoint)
    front = Front(backend)
    try:
        add_ResourceManagerServiceServicer_to_server(front, server)
        if introspection:
            # Imported here, since a pool's own manager has no use for it and must start quickly.
            from autoscaler.wire.introspection import add_introspection

            await add_introspection(server, DESCRIPTOR.services_by_name["ResourceManagerService"].full_name)
        await server.start()
        yield RunningManager(front, address)
    finally:
        with suppress(TimeoutError):
            async with asyncio.timeout(LONGEST_GRACE_AT_SHUTDOWN + _TIME_TO_DIE):
                await front.stop_containers(LONGEST_GRACE_AT_SHUTDOWN)
        await stop_server(server, _TIME_TO_REPORT)
        backend.close()
