"""Stops a Temporal worker's polling without interrupting an open poll.

The SDK's shutdown cancels open polls, and an activity that was being delivered to one then has to time out. That
happens even where the server ends the polls itself. Each poll needs a slot, so withholding slots lets the open polls
finish and prevents new ones.
"""

from __future__ import annotations

import asyncio

from temporalio.worker import (
    CustomSlotSupplier,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
)


class ActivitySlots(CustomSlotSupplier):
    """A supplier of activity slots that can be closed.

    The SDK calls `reserve_slot` on the event loop, and the other methods from its own threads.
    """

    def __init__(self, count: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._free = asyncio.Semaphore(count)
        self._polls: set[SlotPermit] = set()
        self._closed = False
        self.polls_ended = asyncio.Event()
        """Set after `close`, once the last poll has returned or the timeout has passed."""

    def close(self, timeout: float) -> None:
        """Stops granting slots, and gives the open polls `timeout` seconds to return."""
        self._closed = True
        self._loop.call_later(timeout, self.polls_ended.set)
        self._check_polls_ended()

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        await self._free.acquire()
        if self._closed:
            await self._loop.create_future()  # The SDK cancels this as it shuts down.
        permit = SlotPermit()
        self._polls.add(permit)
        return permit

    def try_reserve_slot(self, ctx: SlotReserveContext) -> None:
        """Declines eager activities, which would also bypass the backlog."""

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        self._loop.call_soon_threadsafe(self._end_poll, ctx.permit)

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._end_poll, ctx.permit)
            self._loop.call_soon_threadsafe(self._free.release)

    def _end_poll(self, permit: SlotPermit) -> None:
        self._polls.discard(permit)
        self._check_polls_ended()

    def _check_polls_ended(self) -> None:
        if self._closed and not self._polls:
            self.polls_ended.set()
