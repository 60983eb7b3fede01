"""Binds each slot to one allocation, tells the slot what becomes of that, and lets its worker through the gate."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from weakref import WeakKeyDictionary

from autoscaler._util.tasks import cancel_all
from autoscaler.managers.cluster.driver import CannotLaunch, ClusterBusy, NotNow
from autoscaler.managers.cluster.handles import Slot, Tenant
from autoscaler.managers.cluster.throttle import Pacer, faults_as_refusals
from autoscaler.managers.nomad import names
from autoscaler.managers.nomad.allocations import Allocation
from autoscaler.managers.nomad.api import Api
from autoscaler.managers.nomad.exits import container_exit
from autoscaler.managers.nomad.gate import open_gate
from autoscaler.managers.nomad.reasons import why_not_started
from autoscaler.model.protocol import ContainerExit, ExitStatus

ALLOCATION = "allocation"
OPENED = "opened"
"""The keys of a slot's notes."""


class Tracker:
    def __init__(self, api: Api, tenant: Tenant, pacer: Pacer, found_stray: Callable[[], None]) -> None:
        self._api = api
        self._tenant = tenant
        self._pacer = pacer
        self._found_stray = found_stray
        self._chores: dict[Slot, dict[str, asyncio.Task[None]]] = {}
        self.latest: WeakKeyDictionary[Slot, Allocation] = WeakKeyDictionary()
        self.ended_at: WeakKeyDictionary[Slot, float] = WeakKeyDictionary()

    def take(self, live: dict[int, list[Allocation]]) -> None:
        for slot in list(self._tenant.slots.values()):
            if slot.exit is None:
                bound = slot.notes.get(ALLOCATION)
                if allocation := next((each for each in live.get(slot.id, ()) if bound in (None, each.id)), None):
                    self._report(slot, allocation)
                elif bound:
                    self.look_up_soon(slot)
        if any(each.is_wanted for slot_id in live.keys() - self._tenant.slots.keys() for each in live[slot_id]):
            self._found_stray()

    def look_up_soon(self, slot: Slot) -> None:
        self._chore(slot, "look", self._look_up)

    async def open(self, slot: Slot) -> None:
        if slot not in self.latest:
            await self._look_up(slot)
        if slot.exit is None and slot.stop_status is None:
            admitted = await open_gate(self._api, self.latest[slot], slot.request)
            slot.note(**{ALLOCATION: admitted, OPENED: "yes"})
            if admitted != self.latest[slot].id:
                del self.latest[slot]
                self.look_up_soon(slot)

    async def drop(self, slot: Slot) -> None:
        """Once this returns, no more calls are made for the slot."""
        chores = self._chores.pop(slot, {}).values()
        await cancel_all(chores)

    async def close(self) -> None:
        for slot in list(self._chores):
            await self.drop(slot)

    async def _look_up(self, slot: Slot) -> None:
        if ALLOCATION not in slot.notes:
            listing = await self._api.get(f"job/{names.job_id(self._tenant.id, slot.id)}/allocations")
            if not listing:
                slot.vanished("its job was stopped before it was placed")
                return
            if ALLOCATION not in slot.notes:
                slot.note(**{ALLOCATION: min(listing, key=lambda each: each["CreateIndex"])["ID"]})
        if fields := await self._api.find(f"allocation/{slot.notes[ALLOCATION]}"):
            self._report(slot, Allocation(fields))
        else:
            slot.vanished("Nomad no longer knows its allocation")

    def _report(self, slot: Slot, allocation: Allocation) -> None:
        if slot.exit:
            return
        self.latest[slot] = allocation
        slot.note(**{ALLOCATION: allocation.id})
        is_held = slot.request.placeholder
        if not is_held or allocation.passed_check or allocation.has_ended:
            slot.granted(allocation.node, allocation.memory_mb, allocation.id)
        if allocation.has_started:
            slot.runs(allocation.node, allocation.memory_mb, allocation.id, allocation.address)
        if allocation.has_ended:
            self.ended_at[slot] = time.monotonic()
            slot.ends(container_exit(allocation))
        elif not allocation.has_started:
            slot.waits(why_not_started(allocation))
            if allocation.is_wanted and not (is_held or slot.start_due or OPENED in slot.notes):
                self._chore(slot, "open", self.open)

    def _chore(self, slot: Slot, kind: str, call: Callable[[Slot], Awaitable[None]]) -> None:
        chores = self._chores.setdefault(slot, {})
        if kind not in chores or chores[kind].done():
            chores[kind] = asyncio.create_task(self._persist(slot, kind, call))

    async def _persist(self, slot: Slot, kind: str, call: Callable[[Slot], Awaitable[None]]) -> None:
        while slot.exit is None:
            with suppress(ClusterBusy, NotNow):
                async with self._pacer.turn(kind, slot.waits):
                    with faults_as_refusals(slot.request.worker):
                        try:
                            await call(slot)
                        except CannotLaunch as error:
                            slot.ends(ContainerExit(ExitStatus.INVALID, diagnostics=str(error)))
                return
