"""Runs a Temporal worker as a member of a pool."""

from __future__ import annotations

import asyncio
import signal
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from temporalio.worker import FixedSizeSlotSupplier, Worker, WorkerTuner

from autoscaler.integrations.temporal.occupancy import Occupancy
from autoscaler.integrations.temporal.slots import ActivitySlots
from autoscaler.model.errors import InvalidInput, quoted

if TYPE_CHECKING:
    from temporalio.client import Client as TemporalClient

# The SDK would cancel activities as soon as it shuts down. The pool's `drain_timeout` and `grace` are the limits.
_NEVER = timedelta(days=365)
# A server answers a poll within a minute. A poll that stays open longer is being retried against a server that is down.
_POLL_SECONDS = 90
# A quiet queue's polls can outlast `grace`. A busy queue, where cancelling a poll risks a task, answers at once.
_POLL_SECONDS_AFTER_SIGTERM = 5
_DEFAULT_SLOTS = 100  # The SDK's default.


async def run_worker(client: TemporalClient, **options: Any) -> None:
    """Runs `Worker(client, **options)`, and tells the pool whether it is busy. Call it on the main thread.

    When the pool scales the worker away, or on SIGTERM, it stops polling, finishes its activities, and returns.
    """
    from autoscaler.integrations.temporal.membership import membership  # gRPC cannot load in a workflow's sandbox.

    if options.get("tuner"):
        raise InvalidInput("run_worker supplies its own tuner; give max_concurrent_activities instead")
    loop, occupancy, leaving = asyncio.get_running_loop(), Occupancy(), asyncio.Event()
    slots = ActivitySlots(_take_limit(options, "activities"))
    options["tuner"] = WorkerTuner.create_composite(
        activity_supplier=slots,
        workflow_supplier=FixedSizeSlotSupplier(_take_limit(options, "workflow_tasks")),
        local_activity_supplier=FixedSizeSlotSupplier(_take_limit(options, "local_activities")),
        nexus_supplier=FixedSizeSlotSupplier(_take_limit(options, "nexus_tasks")),
    )
    options["interceptors"] = [occupancy, *options.get("interceptors", ())]
    options.setdefault("graceful_shutdown_timeout", _NEVER)

    def on_sigterm() -> None:
        leaving.set()
        slots.close(timeout=_POLL_SECONDS_AFTER_SIGTERM)

    async with membership(occupancy, leaving):
        if leaving.is_set():
            return
        loop.add_signal_handler(signal.SIGTERM, on_sigterm)
        try:
            async with Worker(client, **options):
                await leaving.wait()
                slots.close(timeout=_POLL_SECONDS)
                await slots.polls_ended.wait()
        finally:
            loop.remove_signal_handler(signal.SIGTERM)


def _take_limit(options: dict[str, Any], kind: str) -> int:
    """Removes and returns a `max_concurrent_*` option, since `Worker` refuses those together with a tuner."""
    limit = options.pop(f"max_concurrent_{kind}", None)
    if limit is None:
        return _DEFAULT_SLOTS
    if not isinstance(limit, int) or limit < 1:
        raise InvalidInput(f"max_concurrent_{kind} must be a whole number from 1, not {quoted(limit)}")
    return limit
