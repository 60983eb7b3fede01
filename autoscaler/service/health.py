"""Whether a served pool is well, for its metrics and for gRPC's health service."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from grpc_health.v1 import health, health_pb2

from autoscaler.model.status import PoolStatus

_WATCH_INTERVAL = 1.0


def is_healthy(status: PoolStatus) -> bool:
    """Whether the pool runs, has no problem, and has a ready worker in each profile that should have any."""
    is_staffed = all(profile.ready or not profile.set_point for profile in status.profiles.values())
    return status.state == "running" and not status.problem and is_staffed


class PoolHealth(health.aio.HealthServicer):  # type: ignore[misc]  # Its stubs leave out `aio`.
    """Answers for `service_name` by the pool's status, read when asked. The empty name stands for the server itself."""

    def __init__(self, service_name: str, status: Callable[[], Future[PoolStatus]]) -> None:
        super().__init__()
        self._service_name = service_name
        self._status = status

    async def Check(self, request: health_pb2.HealthCheckRequest, context: Any) -> Any:
        await self._refresh(request)
        return await super().Check(request, context)

    async def Watch(self, request: health_pb2.HealthCheckRequest, context: Any) -> None:
        await self._refresh(request)
        polling = asyncio.create_task(self._poll(request))
        try:
            await super().Watch(request, context)
        finally:
            polling.cancel()

    async def _poll(self, request: health_pb2.HealthCheckRequest) -> None:
        while True:
            await asyncio.sleep(_WATCH_INTERVAL)
            await self._refresh(request)

    async def _refresh(self, request: health_pb2.HealthCheckRequest) -> None:
        if request.service == self._service_name:
            is_well, reply = is_healthy(await asyncio.wrap_future(self._status())), health_pb2.HealthCheckResponse
            await self.set(self._service_name, reply.SERVING if is_well else reply.NOT_SERVING)
