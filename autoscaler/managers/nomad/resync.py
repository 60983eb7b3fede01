"""Finds what the watch on allocations cannot show: why a job is unplaced, a job that is gone, and a stray one.

It makes two calls however many containers wait, and ever more rarely while nothing is submitted.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress

from autoscaler.managers.cluster.driver import ClusterBusy, NotNow
from autoscaler.managers.cluster.handles import Slot, Tenant
from autoscaler.managers.cluster.throttle import Pacer, faults_as_refusals
from autoscaler.managers.nomad import names
from autoscaler.managers.nomad.api import Api
from autoscaler.managers.nomad.jobs import device_name
from autoscaler.managers.nomad.options import Options
from autoscaler.managers.nomad.reasons import why_unplaced
from autoscaler.managers.nomad.removal import list_jobs, remove_container
from autoscaler.managers.nomad.tracker import ALLOCATION, Tracker

_FIRST_REST = 0.5
_LONGEST_REST = 30.0


class Audit:
    def __init__(self, api: Api, options: Options, tenant: Tenant, pacer: Pacer) -> None:
        self._api = api
        self._options = options
        self._tenant = tenant
        self._pacer = pacer
        self._due = asyncio.Event()

    def soon(self) -> None:
        self._due.set()

    async def run(self, tracker: Tracker) -> None:
        rest = _FIRST_REST
        while True:
            self._due.clear()
            with suppress(ClusterBusy, NotNow):
                async with self._pacer.turn("audit"):
                    with faults_as_refusals(self._tenant.id):
                        await self._look(tracker)
            with suppress(TimeoutError):
                async with asyncio.timeout(rest):
                    await self._due.wait()
            rest = _FIRST_REST if self._due.is_set() else min(2 * rest, _LONGEST_REST)
            await asyncio.sleep(_FIRST_REST)

    async def _look(self, tracker: Tracker) -> None:
        tenant = self._tenant
        known = set(tenant.slots)
        submitted = [slot for slot in tenant.slots.values() if slot.submitted]
        jobs = await list_jobs(self._api, tenant.id)
        for slot_id in jobs.keys() - known - tenant.slots.keys():
            await remove_container(self._api, tenant.id, slot_id)
        waiting = {}
        for slot in filter(_is_unplaced, submitted):
            if slot.id not in jobs or jobs[slot.id]["Status"] == "dead":
                tracker.look_up_soon(slot)
            else:
                waiting[names.job_id(tenant.id, slot.id)] = slot
        if waiting:
            blocked = f'Status == "blocked" and JobID matches "^{names.job_prefix(tenant.id)}"'
            for evaluation in await self._api.get("evaluations", filter=blocked):
                if (held_up := waiting.get(evaluation["JobID"])) and _is_unplaced(held_up):
                    launch = held_up.request.launch
                    needs = [self._options.driver_for(launch.image), *map(device_name, launch.resources)]
                    held_up.waits(why_unplaced(evaluation, needs))


def _is_unplaced(slot: Slot) -> bool:
    return slot.exit is None and ALLOCATION not in slot.notes
