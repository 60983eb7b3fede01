"""The activities that call the service."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from temporalio import activity
from temporalio.exceptions import ApplicationError

from autoscaler.integrations.temporal import messages
from autoscaler.integrations.temporal.messages import ScaleRequest, ScaleResult, WaitRequest
from autoscaler.integrations.temporal.outages import TRANSIENT
from autoscaler.model.errors import AutoscalerError, Reason

if TYPE_CHECKING:  # Workflows import this package too, and gRPC cannot load in their sandbox.
    from autoscaler.api.client import AsyncClient

Result = TypeVar("Result")

# The SDK thins these out to suit the heartbeat timeout.
_HEARTBEAT_SECONDS = 1.0


def scaling_activities(client: AsyncClient) -> list[Callable[..., Any]]:
    """For `Worker(activities=...)`, on a worker outside the profiles that it scales. Keep the client open meanwhile."""

    async def apply(request: ScaleRequest) -> ScaleResult:
        try:
            receipt = await client.scale(
                request.profile, request.workers, ttl=request.ttl_seconds, timestamp=request.timestamp
            )
        except AutoscalerError as error:
            if error.reason is not Reason.STALE_TIMESTAMP:
                raise
            return ScaleResult(request.timestamp, superseded=True, notes=[str(error)])
        return ScaleResult(request.timestamp, repeated=receipt.repeated, notes=list(receipt.notes))

    @activity.defn(name=messages.SCALE)
    async def scale(request: ScaleRequest) -> ScaleResult:
        return await _with_heartbeats(apply(request))

    @activity.defn(name=messages.WAIT_READY)
    async def wait_ready(request: WaitRequest) -> None:
        await _with_heartbeats(client.wait_ready(request.profile, _time_left(request)))

    @activity.defn(name=messages.WAIT_DONE)
    async def wait_done(request: WaitRequest) -> None:
        await _with_heartbeats(client.wait_done(request.profile, _time_left(request)))

    return [scale, wait_ready, wait_done]


def _time_left(request: WaitRequest) -> float | None:
    """A retry does not restart the timeout. Both times are the Temporal server's, so clock skew plays no part."""
    if request.timeout_seconds is None:
        return None
    info = activity.info()
    return max(0.0, request.timeout_seconds - (info.started_time - info.scheduled_time).total_seconds())


async def _with_heartbeats(call: Awaitable[Result]) -> Result:
    """Heartbeats during the call, which is also how a cancellation arrives, and gives its error Temporal's form."""
    task = asyncio.ensure_future(call)
    try:
        while not task.done():
            activity.heartbeat()
            await asyncio.wait([task], timeout=_HEARTBEAT_SECONDS)
        return task.result()
    except AutoscalerError as error:
        raise ApplicationError(
            str(error), type=error.reason.value, non_retryable=error.reason not in TRANSIENT
        ) from None
    finally:
        task.cancel()
