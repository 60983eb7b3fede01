"""A Temporal worker's connection to the pool that started it."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from autoscaler._util.tasks import cancel_all
from autoscaler.api.client import AsyncClient
from autoscaler.integrations.temporal.occupancy import Occupancy
from autoscaler.integrations.temporal.outages import TRANSIENT, Outage
from autoscaler.model.errors import AutoscalerError, InvalidInput, Reason

_INTERVAL_SECONDS = 1.0


@asynccontextmanager
async def membership(occupancy: Occupancy, leaving: asyncio.Event) -> AsyncIterator[None]:
    """Reports the worker's health and activity while the block runs, and sets `leaving` when it should exit.

    Outside a pool it does nothing.
    """
    name = os.environ.get("AUTOSCALER_WORKER_ID")
    if not name:
        yield
        return
    if not os.environ.get("AUTOSCALER_ADDRESS"):
        raise InvalidInput(
            f'{name} has nowhere to report: give its profile `tasks_per_worker` or `health = "report"`, '
            "or set AUTOSCALER_ADDRESS in its `env`"
        )
    async with AsyncClient(retry_for=0) as pool:
        member = _Member(pool, name, int(os.environ["AUTOSCALER_ATTEMPT"]))
        # Call this before taking any work. After it, a scale-down asks the worker to exit instead of sending SIGTERM
        # and then SIGKILL.
        if await member.is_dismissed(timeout=0):
            leaving.set()
        tasks = [asyncio.create_task(member.is_dismissed(timeout=None)), asyncio.create_task(member.report(occupancy))]
        for task in tasks:
            # A task's error also starts a graceful exit, and is raised once the activities have finished.
            task.add_done_callback(lambda _: leaving.set())
        try:
            yield
        finally:
            outcomes = await cancel_all(tasks)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome


class _Member:
    def __init__(self, pool: AsyncClient, name: str, attempt: int) -> None:
        self._pool, self._name, self._attempt = pool, name, attempt
        self._outage = Outage(f"Calling the pool of {name}")

    async def is_dismissed(self, timeout: float | None) -> bool:
        return await self._call_with_retries(
            lambda: self._pool.wait_dismissed(self._name, timeout, attempt=self._attempt)
        )

    async def report(self, occupancy: Occupancy) -> None:
        """Reports health and activity until the worker is dismissed.

        Unchanged reports are sent again, since a restarted controller does not know which workers are busy.
        """
        while not await self._call_with_retries(
            lambda: self._pool.report_worker(self._name, healthy=True, busy=occupancy.sample(), attempt=self._attempt)
        ):
            await occupancy.wait_until_busy(_INTERVAL_SECONDS)

    async def _call_with_retries(self, call: Callable[[], Awaitable[bool]]) -> bool:
        """Makes a call, retrying through an outage, and returns whether the worker should exit."""
        while True:
            try:
                answer = await call()
            except AutoscalerError as error:
                if error.reason is Reason.POOL_STOPPED:
                    return True
                if error.reason not in TRANSIENT:
                    raise
                self._outage.failed(error)
                await asyncio.sleep(_INTERVAL_SECONDS)
            else:
                self._outage.ended()
                return answer
