"""Sees one application through, from its attachment to its end."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from autoscaler._util.tasks import cancel_all
from autoscaler.managers.backend import Observer
from autoscaler.managers.cluster.container import Errand
from autoscaler.managers.cluster.driver import Attachment, ClusterBusy, Driver, MarkingDriver, NotNow
from autoscaler.managers.cluster.handles import Slot, Tenant
from autoscaler.managers.cluster.leases import keep_renewing
from autoscaler.managers.cluster.log_copier import Mirror
from autoscaler.managers.cluster.nodes import Nodes, Target
from autoscaler.managers.cluster.store import Records
from autoscaler.managers.cluster.throttle import Pacer, faults_as_refusals
from autoscaler.managers.logs.store import Logs
from autoscaler.model.errors import AutoscalerError, Reason
from autoscaler.model.protocol import (
    ContainerExit,
    ContainerReport,
    ContainerRequest,
    ContainerState,
    ExitStatus,
    Outcome,
)

log = logging.getLogger(__name__)


@dataclass
class Services:
    driver: Driver
    nodes: Nodes
    records: Records
    logs: Logs
    pacer: Pacer
    observer: Observer | None = None
    """None until the front is there to be told."""


class Tenancy:
    def __init__(self, services: Services, tenant: Tenant, adopted: Iterable[Slot] | None = None) -> None:
        self.tenant = tenant
        self.containers: dict[int, Slot] = {}
        """By the id that the controller knows, until it has forgotten them."""
        self._services = services
        self._avoided: frozenset[str] = frozenset()
        self._attachment: Attachment | None = None
        self._errands: dict[Slot, Errand] = {}
        self._unplaced: dict[Slot, None] = {}
        self._told: dict[Slot, ContainerReport] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._progress = asyncio.Event()
        self._is_new = adopted is None
        self._end_told = tenant.outcome is not None
        self._dropped = False
        tenant.changed = self._tenant_changed
        for slot in adopted or ():
            self._admit(slot)
        self.attached: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.life = asyncio.create_task(self._live())

    def request(self, request: ContainerRequest) -> None:
        held = self.containers.get(request.replaces)
        if held and held.request.placeholder and held.exit is None and held.stop_status is None:
            if self._can_take_over(request, held):
                self._swap(held, request)
                return
            self.stop(request.replaces, ExitStatus.KILLED_BY_CONTROLLER, 0.0)
        slot = Slot(request.id, request, ContainerReport(request.id, ContainerState.REQUESTED))
        self._admit(slot)
        self._begin(slot)

    def stop(self, container_id: int, status: ExitStatus, grace: float) -> None:
        slot = self.containers[container_id]
        only_room = slot.request.placeholder or (slot.start_due and slot.report.state is ContainerState.STARTING)
        kill_at = time.time() + (0.0 if only_room else grace)
        if slot.exit is None and (slot.stop_status is None or kill_at < slot.kill_at):
            slot.stop_status, slot.kill_at = slot.stop_status or status, kill_at
            slot.changed()

    def forget(self, container_id: int) -> None:
        slot = self.containers.pop(container_id, None)
        if slot and slot.removed:
            self._services.records.drop_slot(self.tenant, slot)

    def avoid(self, nodes: frozenset[str]) -> None:
        self._avoided = nodes
        self.reconsider()

    def reconsider(self) -> None:
        for slot in self._unplaced:
            if errand := self._errands.get(slot):
                errand.wake()

    def end(self, outcome: Outcome) -> None:
        if self.tenant.outcome is None:
            self.tenant.outcome = outcome
            self._tenant_changed()

    async def fetch_output(self, container_id: int, due_by: float) -> None:
        """Container 0 stands for all of them."""
        slots = [self.containers.get(container_id)] if container_id else list(self._errands)
        mirrors = [self._errands[slot].mirror for slot in slots if slot in self._errands]
        if self._attachment:
            await asyncio.gather(*(each.fetch(self._attachment) for each in mirrors if each.due_at <= due_by))

    def target(self, request: ContainerRequest) -> Target:
        return self._services.nodes.target(request, self._avoided)

    def store(self, slot: Slot) -> None:
        # A full disk must not keep an application from ending.
        if not self._services.records.put_slot(self.tenant, slot) and self.tenant.outcome is None:
            raise NotNow(self._services.records.failure)

    async def _live(self) -> None:
        try:
            self._attachment = attachment = await self._services.driver.attach(self.tenant)
        except Exception as error:
            if self._is_new:
                self._drop()
            busy = isinstance(error, ClusterBusy | NotNow)
            self.attached.set_exception(AutoscalerError(str(error), Reason.UNAVAILABLE) if busy else error)
            return
        try:
            self.attached.set_result(None)
            if isinstance(self._services.driver, MarkingDriver):
                self._spawn(keep_renewing(self.tenant, attachment))
            for slot in list(self.tenant.slots.values()):
                self._begin(slot)
            while self.tenant.outcome is None or self.tenant.slots:
                self._progress.clear()
                await self._progress.wait()
            await cancel_all(self._tasks)
            await self._finish(attachment, self.tenant.outcome)
            self._drop()
        finally:
            await cancel_all(self._tasks)
            with suppress(ClusterBusy, NotNow), faults_as_refusals(self.tenant.id):
                await attachment.close()

    def _drop(self) -> None:
        self._dropped = True
        self._services.records.drop_tenant(self.tenant)

    async def _finish(self, attachment: Attachment, outcome: Outcome) -> None:
        while True:
            try:
                async with self._services.pacer.turn("finish"):
                    with faults_as_refusals(self.tenant.id):
                        return await attachment.finish(outcome)
            except (ClusterBusy, NotNow) as error:
                log.warning("Cannot end the application %s yet: %s", self.tenant.id, error)

    def _admit(self, slot: Slot) -> None:
        self.containers[slot.request.id] = slot
        if not slot.removed:
            self.tenant.slots[slot.id] = slot
            slot.changed = partial(self._slot_changed, slot)
            self._told[slot] = slot.report
            if slot.report.state is ContainerState.REQUESTED:
                self._unplaced[slot] = None

    def _begin(self, slot: Slot) -> None:
        if not self._attachment:
            return
        services = self._services
        mirror = Mirror(
            self.tenant.id,
            slot,
            services.logs,
            services.pacer,
            lambda key: self._tell(lambda observer: observer.output_written(key)),
        )
        self._errands[slot] = Errand(slot, self._attachment, self, services.pacer, mirror)
        self._spawn(self._run(slot))

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run(self, slot: Slot) -> None:
        await self._errands[slot].run()
        slot.removed = True
        del self._errands[slot], self._told[slot], self.tenant.slots[slot.id]
        if slot.request.id in self.containers:
            self._services.records.put_slot(self.tenant, slot)
        else:
            self._services.records.drop_slot(self.tenant, slot)
        self._progress.set()

    def _can_take_over(self, worker: ContainerRequest, held: Slot) -> bool:
        fixed = self._services.driver.fixed_by_placeholder
        return (
            held.report.state is ContainerState.STARTING
            and worker.memory_mb <= held.report.memory_mb
            and self._services.nodes.keeps(held.report.node, worker)
            and all(getattr(held.request.launch, name) == getattr(worker.launch, name) for name in fixed)
        )

    def _swap(self, slot: Slot, request: ContainerRequest) -> None:
        exit = ContainerExit(ExitStatus.KILLED_BY_CONTROLLER, diagnostics="replaced by its worker")
        ended = replace(slot.report, state=ContainerState.ENDED, waiting_for="", exit=exit)
        self.containers[request.id] = self.containers.pop(slot.request.id)
        slot.request, slot.report, slot.start_due = request, replace(slot.report, id=request.id), True
        slot.changed()
        self._tell(lambda observer: observer.container_changed(self.tenant.id, ended))

    def _slot_changed(self, slot: Slot) -> None:
        if slot.removed:
            return
        # Until it is first sent, a slot has nothing on the cluster to be adopted.
        if slot.attempted:
            self._services.records.put_slot(self.tenant, slot)
        if slot.report.state is not ContainerState.REQUESTED:
            self._unplaced.pop(slot, None)
        if errand := self._errands.get(slot):
            errand.wake()
        if slot.report != self._told[slot]:
            self._told[slot] = slot.report
            self._tell(lambda observer: observer.container_changed(self.tenant.id, slot.report))

    def _tenant_changed(self) -> None:
        if self._dropped:
            return
        self._services.records.put_tenant(self.tenant)
        self._progress.set()
        # Told again, it could end the application that has been revived under the same id.
        if self.tenant.outcome and not self._end_told:
            self._end_told = True
            self._tell(lambda observer: observer.application_ended(self.tenant.id))

    def _tell(self, news: Callable[[Observer], None]) -> None:
        if self._services.observer:
            news(self._services.observer)
