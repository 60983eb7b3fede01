"""The Temporal activities that scale a pool through its service."""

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

# The SDK throttles heartbeats to suit the heartbeat timeout.
_HEARTBEAT_SECONDS = 1.0


def scaling_activities(client: AsyncClient) -> list[Callable[..., Any]]:
    """Returns the activities that `WorkflowPool` calls, for `Worker(activities=...)`.

    Register them on a worker outside the profiles that they scale, and keep `client` open while it runs.
    """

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
        from autoscaler.api.transport.base import Goal  # Imported late, to keep it out of workflows' sandbox.

        # The wait counts from the workflow's call, so that a retry learns of shards that were stopped in between.
        await _with_heartbeats(client._wait(Goal.DONE, request.profile, _time_left(request), _time_waited()))

    return [scale, wait_ready, wait_done]


def _time_left(request: WaitRequest) -> float | None:
    """Returns what remains of a wait's timeout, so that a retry does not restart it."""
    return None if request.timeout_seconds is None else max(0.0, request.timeout_seconds - _time_waited())


def _time_waited() -> float:
    """Returns the seconds since the activity was scheduled. Both times are the server's, so skew has no effect."""
    info = activity.info()
    return max(0.0, (info.started_time - info.scheduled_time).total_seconds())


async def _with_heartbeats(call: Awaitable[Result]) -> Result:
    """Awaits a call while heartbeating, and turns an `AutoscalerError` into an `ApplicationError`.

    Heartbeats are also how an activity learns that it has been cancelled.
    """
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
