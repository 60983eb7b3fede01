"""One application on Nomad: a batch job for each container."""

from __future__ import annotations

import asyncio
import re
import time
from contextlib import suppress
from http import HTTPStatus

from autoscaler.managers.cluster.driver import Attachment, CannotLaunch, ClusterBusy, NotNow, Output
from autoscaler.managers.cluster.handles import Slot, Tenant
from autoscaler.managers.cluster.nodes import Target
from autoscaler.managers.cluster.throttle import Pacer
from autoscaler.managers.nomad import jobs, leases, names, output, removal
from autoscaler.managers.nomad.allocation_watch import AllocationWatch
from autoscaler.managers.nomad.api import Api, Refusal
from autoscaler.managers.nomad.options import Options
from autoscaler.managers.nomad.resync import Audit
from autoscaler.managers.nomad.tracker import ALLOCATION, Tracker
from autoscaler.model.protocol import ContainerExit, ExitStatus, Outcome

_INVALID_JOB = re.compile(r"errors? occurred|validation failed")
_TERMINATED = "terminated"
_TIME_TO_SIGNAL = 3.0
_TIME_TO_FLUSH = 0.2
"""Nomad writes a task's output to its files ten times a second."""


class NomadAttachment(Attachment):
    def __init__(self, api: Api, options: Options, watch: AllocationWatch, pacer: Pacer, tenant: Tenant) -> None:
        self._api = api
        self._options = options
        self._watch = watch
        self._tenant = tenant
        self._audit = Audit(api, options, tenant, pacer)
        self._tracker = Tracker(api, tenant, pacer, self._audit.soon)
        self._auditing = asyncio.create_task(self._audit.run(self._tracker))
        watch.add(tenant.id, self._tracker.take)

    async def submit(self, slot: Slot, target: Target) -> None:
        if ALLOCATION in slot.notes:
            return
        job = jobs.job(self._options, self._tenant.registration, slot.id, slot.request, target)
        try:
            await self._api.put("jobs", {"Job": job})
        except Refusal as refusal:
            if refusal.status == HTTPStatus.BAD_REQUEST or _INVALID_JOB.search(refusal.words):
                raise CannotLaunch(f"Nomad refused its job: {refusal.words}") from None
            raise
        self._audit.soon()

    async def retarget(self, slot: Slot, target: Target) -> None:
        placed = self._tracker.latest.get(slot)
        if placed and not target.allows(placed.node):
            slot.ends(ContainerExit(ExitStatus.KILLED_BY_MANAGER, diagnostics="its node no longer suits it"))
        else:
            await self.submit(slot, target)

    async def start_held(self, slot: Slot) -> None:
        await self._tracker.open(slot)

    async def stop(self, slot: Slot, grace: float) -> None:
        # Stopping the job would do, but Nomad fixes its grace in advance, and cuts that to 30 s by default.
        if grace and (_TERMINATED in slot.notes or await self._signal(slot, "SIGTERM")):
            slot.note(**{_TERMINATED: "yes"})
            return
        if not grace:
            await self._signal(slot, "SIGKILL")
        await removal.stop_job(self._api, self._tenant.id, slot.id)
        if ALLOCATION not in slot.notes:
            # If it has just been placed, it gets no further than its gate.
            slot.vanished("cancelled before it started")

    async def read_output(self, slot: Slot, stderr: bool, cursor: str, most: int) -> Output:
        allocation = self._tracker.latest.get(slot)
        if ALLOCATION not in slot.notes or (allocation and allocation.fields["ClientStatus"] == "lost"):
            return Output(b"", cursor)
        await asyncio.sleep(self._tracker.ended_at.get(slot, 0.0) + _TIME_TO_FLUSH - time.monotonic())
        return await output.read_output(self._api, slot.notes[ALLOCATION], stderr, cursor, most)

    async def remove(self, slot: Slot) -> None:
        await self._tracker.drop(slot)
        await removal.remove_container(self._api, self._tenant.id, slot.id)

    async def renew(self) -> None:
        await leases.renew(self._api, self._tenant)

    async def finish(self, outcome: Outcome) -> None:
        await removal.remove_containers(self._api, self._tenant.id)
        await leases.erase(self._api, self._tenant.id)

    async def close(self) -> None:
        self._watch.remove(self._tenant.id)
        self._auditing.cancel()
        await asyncio.wait([self._auditing])
        await self._tracker.close()

    async def _signal(self, slot: Slot, signal: str) -> bool:
        """Whether it was sent. It fails if the task is not running, or its node is out of reach."""
        if ALLOCATION in slot.notes and not slot.request.placeholder:
            path = f"client/allocation/{slot.notes[ALLOCATION]}/signal"
            with suppress(ClusterBusy, NotNow):
                await self._api.send("PUT", path, {}, {"Task": names.TASK, "Signal": signal}, _TIME_TO_SIGNAL)
                return True
        return False
