"""Sees one slot through, from its request to its removal, a call at a time."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from autoscaler.core.resources import ContainerExit, ContainerRequest, ContainerState, ExitStatus
from autoscaler.managers.clusters.driver import Attachment, CannotLaunch, ClusterBusy, NotNow
from autoscaler.managers.clusters.mirror import Mirror
from autoscaler.managers.clusters.nodes import NoNodeSuits, Target
from autoscaler.managers.clusters.pacing import Pacer
from autoscaler.managers.clusters.slot import Slot

_TIME_BETWEEN_KILLS = 10.0

log = logging.getLogger(__name__)


class Office(Protocol):
    def target(self, request: ContainerRequest) -> Target: ...

    def store(self, slot: Slot) -> None:
        """Raises `NotNow` if it cannot."""


class Errand:
    def __init__(self, slot: Slot, attachment: Attachment, office: Office, pacer: Pacer, mirror: Mirror) -> None:
        self._slot = slot
        self._attachment = attachment
        self._office = office
        self._pacer = pacer
        self.mirror = mirror
        self._woken = asyncio.Event()
        self._interruptible: asyncio.Timeout | None = None
        self._target: Target | None = None
        self._stopped_for: float | None = None
        self._stop_again_at = 0.0

    def wake(self) -> None:
        self._woken.set()

    def interrupt(self) -> None:
        """A slot that is to stop, or has ended, need not wait its turn to be submitted."""
        if self._interruptible and not self._interruptible.expired():
            self._interruptible.reschedule(0)
        self.wake()

    async def run(self) -> None:
        slot = self._slot
        while slot.exit is None:
            self._woken.clear()
            if not await self._step():
                stopping = slot.stop_status is not None
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._stop_again_at - time.time() if stopping else None):
                        await self._woken.wait()
        if slot.report.state is not ContainerState.ENDED:
            await self.mirror.fetch(self._attachment, last=True)
            exit = replace(slot.exit, stderr_tail=slot.exit.stderr_tail or self.mirror.stderr_tail)
            slot.report = replace(slot.report, state=ContainerState.ENDED, waiting_for="", address="", exit=exit)
            slot.changed()
        while slot.attempted and not await self._call("remove", lambda: self._attachment.remove(slot)):
            pass

    async def _step(self) -> bool:
        """Whether there was anything to do."""
        slot = self._slot
        if slot.stop_status is not None:
            return await self._stop()
        if slot.start_due:
            if await self._call("start", lambda: self._attachment.start_held(slot)):
                slot.start_due = False
                slot.changed()
            return True
        if slot.report.state is not ContainerState.REQUESTED:
            return False
        try:
            target = self._office.target(slot.request)
        except NoNodeSuits as obstacle:
            if slot.attempted:
                # The cluster may still place it where it no longer belongs, so it is asked for anew.
                slot.stop_status, slot.kill_at = ExitStatus.KILLED_BY_MANAGER, 0.0
                slot.changed()
            slot.waits(str(obstacle))
            return slot.attempted
        if not slot.submitted:
            await self._submit(target)
        elif self._target is None:
            self._target = target  # Adopted.
        elif target == self._target:
            return False
        elif await self._call("retarget", lambda: self._attachment.retarget(slot, target)):
            self._target = target
        return True

    async def _submit(self, target: Target) -> None:
        slot = self._slot

        async def submit() -> None:
            self._interruptible = None
            if slot.exit or slot.stop_status is not None:
                return
            slot.attempted = True
            self._office.store(slot)
            held_up_by = slot.report.waiting_for
            await self._attachment.submit(slot, target)
            slot.submitted, self._target = True, target
            if slot.report.waiting_for == held_up_by:
                slot.waits("")

        with suppress(TimeoutError):
            async with asyncio.timeout(None) as self._interruptible:
                await self._call((slot.request.launch.profile, slot.request.memory_mb), submit)
        self._interruptible = None

    async def _stop(self) -> bool:
        slot = self._slot
        if not slot.attempted:
            slot.ends(ContainerExit(ExitStatus.ABORTED, diagnostics="cancelled before it started"))
            return True
        kill_at = slot.kill_at
        if self._stopped_for == kill_at and time.time() < self._stop_again_at:
            return False

        async def stop() -> None:
            now = time.time()
            await self._attachment.stop(slot, max(0.0, kill_at - now))
            self._stopped_for, self._stop_again_at = kill_at, kill_at if kill_at > now else now + _TIME_BETWEEN_KILLS

        await self._call("stop", stop)
        return True

    async def _call(self, kind: Hashable, call: Callable[[], Awaitable[None]]) -> bool:
        """Whether it succeeded. If not, the next one of its kind waits."""
        slot = self._slot
        try:
            async with self._pacer.turn(kind, slot.waits):
                try:
                    await call()
                except CannotLaunch as error:
                    slot.ends(ContainerExit(ExitStatus.INVALID, diagnostics=str(error)))
                except (ClusterBusy, NotNow):
                    raise
                except Exception as error:
                    log.exception("A call for %s failed", slot.request.worker)
                    raise NotNow(f"the manager met an error ({type(error).__name__}); see its log") from error
        except (ClusterBusy, NotNow) as error:
            slot.waits(str(error))
            return False
        return True
