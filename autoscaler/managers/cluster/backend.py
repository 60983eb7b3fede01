"""The backend for any real cluster: a `Driver`, with everything that drivers share."""

from __future__ import annotations

import asyncio
import logging
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from autoscaler.config.manager import ClusterSettings
from autoscaler.managers.backend import Backend, ContainerKey, LogPiece, Observer
from autoscaler.managers.cluster.application import Services, Tenancy
from autoscaler.managers.cluster.driver import Driver
from autoscaler.managers.cluster.handles import Tenant
from autoscaler.managers.cluster.log_copier import SHORTEST_POLL
from autoscaler.managers.cluster.nodes import Nodes
from autoscaler.managers.cluster.store import Records
from autoscaler.managers.cluster.throttle import Pacer
from autoscaler.managers.logs.store import open_logs
from autoscaler.model.errors import AutoscalerError, Reason
from autoscaler.model.protocol import ContainerRequest, ExitStatus, ManagerInfo, Node, Outcome, Registration
from autoscaler.rpc.manager_process import records_path

_TIME_TO_FINISH = 10.0

log = logging.getLogger(__name__)


class ClusterBackend(Backend):
    adopts = True

    _info: ManagerInfo

    def __init__(self, driver: Driver, settings: ClusterSettings, folder: Path) -> None:
        logs = open_logs(settings.log_dir, folder, settings.log_limit_mb)
        records = Records(records_path(folder, settings.kind))
        self._services = Services(driver, Nodes(self._node_changed), records, logs, Pacer())
        self._tenancies: dict[str, Tenancy] = {}

    async def connect(self) -> None:
        services = self._services
        recorded = list(services.records.load())
        self._info = replace(await services.driver.connect(services.nodes), log_location=str(services.logs.folder))
        for tenant, slots in recorded:
            self._tenancies[tenant.id] = Tenancy(services, tenant, slots)
            await self._tenancies[tenant.id].attached

    def open(self, observer: Observer) -> ManagerInfo:
        self._services.observer = observer
        for node in self._services.nodes.known.values():
            observer.node_changed(node)
        for tenancy in list(self._tenancies.values()):
            containers = [(slot.request, slot.report) for slot in tenancy.containers.values()]
            observer.adopted(tenancy.tenant.registration, containers)
            if tenancy.tenant.outcome:
                observer.application_ended(tenancy.tenant.id)
        return self._info

    async def attach(self, registration: Registration) -> None:
        services, application_id = self._services, registration.application_id
        while (tenancy := self._tenancies.get(application_id)) and tenancy.tenant.outcome and not tenancy.life.done():
            await asyncio.wait([tenancy.life])
        self._tenancies = {key: each for key, each in self._tenancies.items() if not each.life.done()}
        tenancy = self._tenancies.get(application_id)
        tenant = tenancy.tenant if tenancy else Tenant(registration)
        tenant.registration = replace(registration, revive=False)
        if not services.records.put_tenant(tenant):
            raise AutoscalerError(services.records.failure, Reason.STATE_UNWRITABLE)
        tenancy = self._tenancies[application_id] = tenancy or Tenancy(services, tenant)
        await asyncio.shield(tenancy.attached)

    def request(self, application_id: str, request: ContainerRequest) -> None:
        self._tenancies[application_id].request(request)

    def stop(self, key: ContainerKey, status: ExitStatus, grace: float) -> None:
        self._tenancies[key.application_id].stop(key.container_id, status, grace)

    def forget(self, key: ContainerKey) -> None:
        if (tenancy := self._tenancies.get(key.application_id)) and not tenancy.life.done():
            tenancy.forget(key.container_id)

    def avoid(self, application_id: str, nodes: frozenset[str]) -> None:
        if tenancy := self._tenancies.get(application_id):
            tenancy.avoid(nodes)

    def finish(self, application_id: str, outcome: Outcome) -> None:
        if (tenancy := self._tenancies.get(application_id)) and not tenancy.life.done():
            tenancy.end(outcome)

    async def finished(self, application_id: str) -> None:
        if tenancy := self._tenancies.get(application_id):
            await asyncio.shield(tenancy.life)

    def read_log(self, key: ContainerKey, stderr: bool, offset: int, limit: int) -> LogPiece:
        return self._services.logs.read(key, stderr, offset, limit)

    async def fetch_output(self, key: ContainerKey) -> None:
        if tenancy := self._tenancies.get(key.application_id):
            await asyncio.shield(tenancy.fetch_output(key.container_id, due_by=sys.float_info.max))

    async def follow_output(self, key: ContainerKey) -> None:
        while tenancy := self._tenancies.get(key.application_id):
            await asyncio.shield(tenancy.fetch_output(key.container_id, due_by=asyncio.get_running_loop().time()))
            await asyncio.sleep(SHORTEST_POLL / 2)

    async def disconnect(self, *, vacate: bool) -> None:
        if vacate:
            for application_id in self._tenancies:
                self.finish(application_id, Outcome.KILLED)
        if ending := [each.life for each in self._tenancies.values() if each.tenant.outcome]:
            await asyncio.wait(ending, timeout=_TIME_TO_FINISH)
        for tenancy in self._tenancies.values():
            if tenancy.life.cancel() and tenancy.tenant.outcome:
                log.error("The application %s could not be ended, and may still have containers", tenancy.tenant.id)
            with suppress(asyncio.CancelledError):
                await tenancy.life
        await self._services.driver.close()

    def close(self) -> None:
        self._services.logs.close()
        self._services.records.close()

    def _node_changed(self, node: Node) -> None:
        if self._services.observer:
            self._services.observer.node_changed(node)
        for tenancy in self._tenancies.values():
            tenancy.reconsider()
