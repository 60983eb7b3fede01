"""One application's pods: making, starting, stopping and removing them."""

from __future__ import annotations

import asyncio
import secrets
import time
from contextlib import suppress
from http import HTTPStatus

from autoscaler._util.tasks import cancel_all
from autoscaler.managers.cluster.driver import Attachment, CannotLaunch, ClusterBusy, NotNow, Output
from autoscaler.managers.cluster.handles import Slot, Tenant
from autoscaler.managers.cluster.nodes import Target
from autoscaler.managers.kubernetes import gate, leases
from autoscaler.managers.kubernetes.api import Absent, Api, Conflict, Exists, Json, Refusal
from autoscaler.managers.kubernetes.files import Shipper
from autoscaler.managers.kubernetes.manifest import pod_manifest, port_of, whole_seconds
from autoscaler.managers.kubernetes.names import Ownership, digest, slug
from autoscaler.managers.kubernetes.node_watch import NodeWatch
from autoscaler.managers.kubernetes.output import read_output
from autoscaler.managers.kubernetes.pod_watch import OVERDUE, PodWatch
from autoscaler.managers.launch import command_line, environment
from autoscaler.model.protocol import ContainerState, Outcome

_MALFORMED = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
_SLACK = 2.0
"""The kubelet gives any container this much grace, so its timing is no finer."""


class KubernetesAttachment(Attachment):
    def __init__(self, api: Api, template: Json, nodes: NodeWatch, tenant: Tenant, owner: Json | None) -> None:
        if "prefix" not in tenant.notes:
            # With a random part, a pod that has a slot's name can only be that slot's.
            tenant.note(prefix=f"{slug(tenant.registration.name)}-{secrets.token_hex(4)}")
        self._api = api
        self._template = template
        self._nodes = nodes
        self._tenant = tenant
        self._ownership = Ownership(tenant.id, tenant.registration.name, owner)
        self._pods = PodWatch(api, tenant, nodes)
        self._shipper = Shipper(api, self._ownership, tenant.notes["prefix"])
        self._tasks: list[asyncio.Task[None]] = []

    async def open(self) -> None:
        await self._pods.watch.look()
        if "marked" in self._tenant.notes:
            if self._tenant.outcome is None:
                await self.renew()
        else:
            try:
                await leases.create_mark(self._api, self._ownership, self._tenant.mark())
            except ClusterBusy:
                with suppress(ClusterBusy, NotNow, TimeoutError):
                    await asyncio.wait_for(leases.delete_mark(self._api, self._tenant.id), _SLACK)
                raise
            self._tenant.note(marked="yes")
        self._tasks = [asyncio.create_task(self._pods.watch.run()), asyncio.create_task(self._pods.sweep())]

    async def submit(self, slot: Slot, target: Target) -> None:
        metadata = self._ownership.metadata(self._pods.name_of(slot))
        pod = pod_manifest(self._template, metadata, slot.request, target)
        if slot.request.launch.shipments:
            await self._shipper.add_to(pod, slot.request.launch.shipments)
        with suppress(Exists):
            await self._send("POST", self._api.path("pods"), pod)
            slot.note(target=_fingerprint(target))

    async def retarget(self, slot: Slot, target: Target) -> None:
        """A pod's affinity is fixed, so it makes way for another, provided that it still has no node."""
        name = self._pods.name_of(slot)
        if slot.notes.get("target") == _fingerprint(target):
            return
        try:
            pod = await self._api.call("GET", self._api.path("pods", name))
            if pod["spec"].get("nodeName"):
                return
            self._pods.withdrawn.add(name)
            unchanged = {"resourceVersion": pod["metadata"]["resourceVersion"]}
            await self._api.call("DELETE", self._api.path("pods", name), {"preconditions": unchanged})
        except Conflict:
            self._pods.withdrawn.discard(name)
            raise NotNow("its pod changed while it was being moved") from None
        except Absent:
            pass
        self._pods.ask_anew(slot, name)

    async def start_held(self, slot: Slot) -> None:
        name, request, held = self._pods.name_of(slot), slot.request, slot.report
        variables = environment(request, held.memory_mb, held.node, port_of(name, request))
        script = gate.script(command_line(request, held.memory_mb), variables)
        with suppress(Absent):
            await self._send("PATCH", self._path(slot), {"metadata": {"annotations": {gate.ANNOTATION: script}}})

    async def stop(self, slot: Slot, grace: float) -> None:
        """A kubelet never shortens a grace that has begun. A pod with much of one left is given up, not waited for."""
        now, seconds = time.time(), whole_seconds(grace)
        gone_by, killed_by = (float(slot.notes.get(key, "inf")) for key in ("gone_by", "killed_by"))
        outlasts_kill = killed_by + _SLACK < now < gone_by - OVERDUE
        try:
            if slot.report.node in self._nodes.silent or now > gone_by + OVERDUE or outlasts_kill:
                await self._delete(slot, 0)
                slot.vanished("its node did not report its end")
            elif "gone_by" not in slot.notes:
                if not await self._expire(slot, seconds):
                    await self._delete(slot, seconds)
                slot.note(gone_by=str(now + seconds))
            elif now + seconds < min(gone_by, killed_by) - _SLACK:
                await self._delete(slot, seconds)
                slot.note(killed_by=str(now + seconds))
        except Absent:
            slot.vanished("its pod is gone")

    async def read_output(self, slot: Slot, stderr: bool, cursor: str, most: int) -> Output:
        """Kubernetes merges the two streams."""
        if stderr or slot.report.node in self._nodes.silent:
            return Output(b"", cursor)
        return await read_output(self._api, self._pods.name_of(slot), cursor, most)

    async def remove(self, slot: Slot) -> None:
        with suppress(Absent):
            await self._delete(slot, 0)

    async def renew(self) -> None:
        try:
            await leases.renew_mark(self._api, self._tenant.id, self._tenant.mark())
        except Absent:
            self._tenant.lost("its Lease was deleted, as `autoscaler cleanup` does")

    async def finish(self, outcome: Outcome) -> None:
        await leases.delete_contents(self._api, self._tenant.id, 0)
        await leases.delete_mark(self._api, self._tenant.id)

    async def close(self) -> None:
        await cancel_all(self._tasks)

    async def _expire(self, slot: Slot, seconds: int) -> bool:
        """A pod that passes its deadline is stopped as a deleted one is, with its whole grace, but keeps its log."""
        running = slot.report.state is ContainerState.RUNNING
        if running and whole_seconds(slot.request.launch.grace) <= seconds + 1:
            with suppress(Refusal):  # A policy or a quota may forbid deadlines.
                await self._api.call("PATCH", self._path(slot), {"spec": {"activeDeadlineSeconds": 1}})
                return True
        return False

    def _path(self, slot: Slot) -> str:
        return self._api.path("pods", self._pods.name_of(slot))

    async def _delete(self, slot: Slot, seconds: int) -> None:
        await self._api.call("DELETE", self._path(slot), {"gracePeriodSeconds": seconds})

    async def _send(self, method: str, path: str, body: Json) -> None:
        try:
            await self._api.call(method, path, body, fieldValidation="Strict")
        except Refusal as refusal:
            if refusal.code in _MALFORMED:
                raise CannotLaunch(str(refusal)) from None
            raise


def _fingerprint(target: Target) -> str:
    return digest(repr((sorted(target.avoided) if target.only is None else [sorted(target.only)], target.disfavored)))
