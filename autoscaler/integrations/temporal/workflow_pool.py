"""Scales a pool from a workflow. It is deterministic: it reads only workflow time, and only calls activities."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from autoscaler.integrations.temporal import messages
from autoscaler.integrations.temporal.messages import ScaleRequest, ScaleResult, WaitRequest
from autoscaler.model.errors import Reason

_RETRIES = RetryPolicy(maximum_interval=timedelta(seconds=10))
_HEARTBEAT_TIMEOUT = timedelta(seconds=15)
# Temporal requires a timeout for each attempt, but the heartbeat timeout is what detects a dead one.
_LONGEST_ATTEMPT = timedelta(days=365)
# Added to a wait's timeout so that the service times out first: its error says what the pool was waiting for.
_REPLY_MARGIN = timedelta(seconds=30)
_RENEWALS_PER_TTL = 3


@dataclass
class _ProfileRequests:
    """What one workflow run has asked of one profile."""

    timestamp: int = 0
    set_points: dict[int, int] = field(default_factory=dict)
    """By timestamp, the last acknowledged set point and later ones in flight. A renewal repeats the newest."""
    in_scaled_block: bool = False
    """Whether a `scaled` block is open."""
    ttl: timedelta | None = None
    """The `ttl` of the open `scaled` block."""


# Each workflow run, and each replay of it, has its own event loop. Keying by the loop orders timestamps across a run's
# `WorkflowPool`s, and keeps runs apart even when this module is passed through the sandbox and so shared.
_RUNS: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[str, _ProfileRequests]] = WeakKeyDictionary()


def _requests_for(profile: str) -> _ProfileRequests:
    return _RUNS.setdefault(asyncio.get_running_loop(), {}).setdefault(profile, _ProfileRequests())


class WorkflowPool:
    """Scales a pool from inside a workflow. A failed call raises `ActivityError`; its cause's `type` is the reason."""

    def __init__(self, *, task_queue: str | None = None, retry_for: timedelta | None = None) -> None:
        """`task_queue` is where `scaling_activities` run; the default is the workflow's own.

        A scale is retried for `retry_for` while the service is unreachable; the default is for ever.
        """
        self._task_queue = task_queue
        self._retry_for = retry_for

    async def scale(self, profile: str, workers: int, *, ttl: timedelta | None = None) -> ScaleResult:
        """Sets the set point. Of two calls the later wins, in whatever order they reach the service."""
        requests = _requests_for(profile)
        # Workflow time does not advance within a workflow task, so add 1 ms to keep the calls in order.
        timestamp = requests.timestamp = max(workflow.time_ns() // 1_000_000, requests.timestamp + 1)
        requests.set_points[timestamp] = workers
        request = ScaleRequest(profile, workers, timestamp, _seconds(requests.ttl if ttl is None else ttl))
        try:
            result: ScaleResult = await self._call(messages.SCALE, request, self._retry_for, ScaleResult)
        except ActivityError:
            requests.set_points.pop(timestamp, None)  # Renewals must not repeat a number that was refused.
            raise
        requests.set_points = {at: count for at, count in requests.set_points.items() if at >= timestamp}
        return result

    async def wait_ready(self, profile: str, timeout: timedelta | None = None) -> None:
        """Returns once exactly the workers asked for are there, each ready or done."""
        await self._wait(messages.WAIT_READY, profile, timeout)

    async def wait_done(self, profile: str, timeout: timedelta | None = None) -> None:
        """Returns once every worker has exited with 0."""
        await self._wait(messages.WAIT_DONE, profile, timeout)

    @asynccontextmanager
    async def scaled(
        self, profile: str, workers: int, *, ttl: timedelta | None = timedelta(minutes=10)
    ) -> AsyncIterator[None]:
        """Scales up for the block, and to zero after it, even on failure or cancellation.

        A terminated workflow runs no more code, so the set point carries a `ttl`, which the block keeps renewing.
        """
        requests = _requests_for(profile)
        if requests.in_scaled_block:
            raise ApplicationError(
                f"{profile}: a `scaled` block is already open; call `scale` inside it to change the number",
                type=Reason.INVALID_ARGUMENT.value,
                non_retryable=True,
            )
        requests.in_scaled_block, requests.ttl = True, ttl
        left, run = asyncio.Event(), asyncio.get_running_loop()
        try:
            await self.scale(profile, workers)
            if ttl is not None:
                # Ended by `left`, not cancelled: the SDK drops a cancellation that races an activity's completion.
                asyncio.create_task(self._renew(profile, ttl, left))  # noqa: RUF006  The workflow holds its tasks.
            yield
        finally:
            # A run that was evicted from its worker continues elsewhere. The garbage collector closes this copy of it,
            # outside any loop or on another workflow's, and that must not scale anything.
            if asyncio._get_running_loop() is run:
                left.set()
                requests.in_scaled_block, requests.ttl = False, None
                await self._release(profile)

    async def _renew(self, profile: str, ttl: timedelta, left: asyncio.Event) -> None:
        while True:
            with suppress(TimeoutError):
                await workflow.wait_condition(left.is_set, timeout=ttl / _RENEWALS_PER_TTL)
            if left.is_set():
                return
            set_points = _requests_for(profile).set_points
            try:
                await self.scale(profile, set_points[max(set_points)])
            except ActivityError as error:
                workflow.logger.warning("The ttl of %s was not renewed: %s", profile, error.cause)

    async def _release(self, profile: str) -> None:
        """Scales to zero, and waits for that to finish even if the workflow is cancelled meanwhile."""
        release = asyncio.create_task(self.scale(profile, 0))
        try:
            await asyncio.shield(release)
        except asyncio.CancelledError:
            await release
            raise

    async def _wait(self, name: str, profile: str, timeout: timedelta | None) -> None:
        limit = None if timeout is None else max(timeout, timedelta()) + _REPLY_MARGIN
        await self._call(name, WaitRequest(profile, _seconds(timeout)), limit)

    async def _call(self, name: str, request: object, limit: timedelta | None, result_type: type | None = None) -> Any:
        return await workflow.execute_activity(
            name,
            request,
            result_type=result_type,
            task_queue=self._task_queue,
            schedule_to_close_timeout=limit,
            start_to_close_timeout=_LONGEST_ATTEMPT,
            heartbeat_timeout=_HEARTBEAT_TIMEOUT,
            retry_policy=_RETRIES,
        )


def _seconds(duration: timedelta | None) -> float | None:
    return None if duration is None else duration.total_seconds()
