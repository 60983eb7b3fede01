"""Sees one slot through, from its request to its removal, a call at a time."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Protocol

from autoscaler.managers.cluster.driver import Attachment, CannotLaunch, ClusterBusy, NotNow
from autoscaler.managers.cluster.handles import Slot
from autoscaler.managers.cluster.log_copier import Mirror
from autoscaler.managers.cluster.nodes import NoNodeSuits, Target
from autoscaler.managers.cluster.throttle import Pacer, faults_as_refusals
from autoscaler.model.protocol import ContainerExit, ContainerRequest, ContainerState, ExitStatus

_TIME_BETWEEN_KILLS = 10.0


class _NoLongerDue(Exception):
    """The slot changed while the call waited its turn."""


class Office(Protocol):
    def target(self, request: ContainerRequest) -> Target: ...

    def store(self, slot: Slot) -> None:
        """Raises `NotNow` if it cannot, and a successor would need the record."""


class Errand:
    def __init__(self, slot: Slot, attachment: Attachment, office: Office, pacer: Pacer, mirror: Mirror) -> None:
        self._slot = slot
        self._attachment = attachment
        self._office = office
        self._pacer = pacer
        self.mirror = mirror
        self._woken = asyncio.Event()
        self._in_queue: tuple[asyncio.Timeout, Callable[[], bool]] | None = None
        """While a call waits its turn: the way to call it off, and whether it is still due."""
        self._held_up_by = ""
        self._target: Target | None = None
        self._stopped_for: float | None = None
        self._stop_again_at = 0.0

    def wake(self) -> None:
        if self._in_queue:
            waiting, is_due = self._in_queue
            if not is_due():
                self._in_queue = None
                waiting.reschedule(0)
        self._woken.set()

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
        while slot.attempted and not await self._call(("remove", slot.report.node), self._remove, lambda: True):
            pass

    async def _step(self) -> bool:
        """Whether there was anything to do."""
        slot = self._slot
        if slot.stop_status is not None:
            return await self._stop()
        if self._is_to_start():
            await self._call(("start", slot.report.node), self._start, self._is_to_start)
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
            self._hold_up(str(obstacle))
            return slot.attempted
        is_due = partial(self._is_bound_for, target)
        if not slot.submitted:
            await self._call(
                (slot.request.launch.profile, slot.request.memory_mb), partial(self._submit, target), is_due
            )
        elif self._target is None:
            self._target = target  # Adopted.
        elif target == self._target:
            return False
        elif await self._call("retarget", lambda: self._attachment.retarget(slot, target), is_due):
            self._target = target
        return True

    def _is_wanted_as(self, state: ContainerState) -> bool:
        return self._slot.exit is None and self._slot.stop_status is None and self._slot.report.state is state

    def _is_to_start(self) -> bool:
        return self._slot.start_due and self._is_wanted_as(ContainerState.STARTING)

    def _is_bound_for(self, target: Target) -> bool:
        try:
            return self._is_wanted_as(ContainerState.REQUESTED) and self._office.target(self._slot.request) == target
        except NoNodeSuits:
            return False

    async def _submit(self, target: Target) -> None:
        slot = self._slot
        self._office.store(replace(slot, attempted=True))
        slot.attempted = True
        # A call that fails may yet take effect, and then its target is the one that the cluster has.
        self._target = self._target or target
        await self._attachment.submit(slot, target)
        slot.submitted = True

    async def _start(self) -> None:
        self._office.store(self._slot)
        await self._attachment.start_held(self._slot)
        self._slot.start_due = False
        self._slot.changed()

    async def _remove(self) -> None:
        self._office.store(self._slot)
        await self._attachment.remove(self._slot)

    async def _stop(self) -> bool:
        slot = self._slot
        if not slot.attempted:
            slot.ends(ContainerExit(ExitStatus.ABORTED, diagnostics="cancelled before it started"))
            return True
        if self._stopped_for == slot.kill_at and time.time() < self._stop_again_at:
            return False

        async def stop() -> None:
            kill_at, now = slot.kill_at, time.time()
            await self._attachment.stop(slot, max(0.0, kill_at - now))
            self._stopped_for, self._stop_again_at = kill_at, kill_at if kill_at > now else now + _TIME_BETWEEN_KILLS

        await self._call(("stop", slot.report.node), stop, lambda: slot.exit is None)
        return True

    async def _call(self, kind: Hashable, call: Callable[[], Awaitable[None]], is_due: Callable[[], bool]) -> bool:
        """Whether it was made, and succeeded. If it failed, the next one of its kind waits."""
        slot = self._slot
        try:
            async with asyncio.timeout(None) as waiting:
                self._in_queue = waiting, is_due
                async with self._pacer.turn(kind, self._hold_up):
                    called_off, self._in_queue = self._in_queue is None, None
                    if called_off or not is_due():
                        raise _NoLongerDue
                    with faults_as_refusals(slot.request.worker):
                        try:
                            await call()
                        except CannotLaunch as error:
                            slot.ends(ContainerExit(ExitStatus.INVALID, diagnostics=str(error)))
        except (TimeoutError, _NoLongerDue):
            return False
        except (ClusterBusy, NotNow) as error:
            self._hold_up(str(error))
            return False
        finally:
            self._in_queue = None
        if self._held_up_by and slot.report.waiting_for == self._held_up_by:
            self._hold_up("")
        return True

    def _hold_up(self, reason: str) -> None:
        self._held_up_by = reason
        self._slot.waits(reason)
