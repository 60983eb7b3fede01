"""The containers that an application has been granted: starting them, stopping them and giving them back."""

from __future__ import annotations

import asyncio
import logging
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from autoscaler._util.tasks import cancel_all
from autoscaler.managers import launch
from autoscaler.managers.cluster.driver import WORKER_PORTS, CannotLaunch, ClusterBusy, RetryLater
from autoscaler.managers.cluster.handles import ContainerHandle
from autoscaler.managers.yarn import script
from autoscaler.managers.yarn.hadoop.jvm import HadoopError, call
from autoscaler.managers.yarn.hadoop.master import Grant
from autoscaler.managers.yarn.hadoop.node_managers import NodeManagers
from autoscaler.managers.yarn.hadoop.resource_manager import ResourceManager
from autoscaler.managers.yarn.staging import Staging
from autoscaler.model.protocol import ContainerExit, ContainerState, ExitStatus

_MAX_CONCURRENT_CALLS = 16
_FIRST_POLL, _LONGEST_POLL = 0.05, 1.0
_RELEASE_INTERVAL = 5.0

log = logging.getLogger(__name__)


@dataclass(eq=False)
class GrantedContainer:
    handle: ContainerHandle
    grant: Grant
    launch_task: asyncio.Task[None] | None = None
    start_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    failure: ContainerExit | None = None
    """Why its launch failed, while YARN has yet to confirm its release."""

    @property
    def start_sent(self) -> bool:
        """Whether its node may have been told to start it."""
        return "port" in self.handle.notes


def stored_grant(handle: ContainerHandle) -> Grant | None:
    notes = handle.notes
    if "container" not in notes:
        return None
    return Grant(notes["container"], notes["node"], notes["address"], notes["web"], int(notes["mb"]))


class Containers:
    def __init__(
        self, manager: ResourceManager, node_managers: NodeManagers, staging: Staging, beat_soon: Callable[[], None]
    ) -> None:
        self.granted: dict[str, GrantedContainer] = {}
        self.releases: set[str] = set()
        """For the next heartbeat."""
        self._manager = manager
        self._node_managers = node_managers
        self._staging = staging
        self._beat_soon = beat_soon
        self._calls = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)

    def of(self, handle: ContainerHandle) -> GrantedContainer | None:
        return self.granted.get(handle.notes.get("container", ""))

    def add(self, handle: ContainerHandle, grant: Grant) -> None:
        self.granted[grant.id] = container = GrantedContainer(handle, grant)
        handle.note(
            container=grant.id, node=grant.node, address=grant.address, web=grant.web_address, mb=str(grant.memory_mb)
        )
        handle.granted(grant.node, grant.memory_mb, grant.id)
        self.start(container)

    def start(self, container: GrantedContainer) -> None:
        handle = container.handle
        if not (container.launch_task or handle.request.placeholder or handle.report.state is ContainerState.RUNNING):
            container.launch_task = asyncio.create_task(self._launch(container))

    async def stop(self, container: GrantedContainer, grace: float) -> None:
        async with container.start_lock:
            if not container.start_sent:
                self.release_and_end(
                    container, ContainerExit(ExitStatus.ABORTED, diagnostics="cancelled before it started")
                )
                return
        running = container.handle.report.state is ContainerState.RUNNING
        if grace and (running or await self._state(container) is ContainerState.RUNNING):
            try:
                # A ResourceManager that hangs must not put off the kill, which goes straight to the node.
                with suppress(TimeoutError):
                    async with asyncio.timeout(grace):
                        await call(self._manager.terminate, container.grant.id)
            except HadoopError as error:
                why = f"cannot signal it through YARN's ResourceManager: {error}"
                if not error.is_a("ContainerNotFoundException", "ApplicationNotFoundException"):
                    raise ClusterBusy(why) from None
                # Unless it has just ended, the ResourceManager has restarted and not yet heard from the node.
                if await self._state(container) is ContainerState.RUNNING:
                    raise RetryLater(why) from None
        else:
            try:
                await call(self._node_managers.kill, container.grant)
            except HadoopError as error:
                # A release is the second choice: it is reported as the end before the processes are gone.
                log.info("Cannot stop %s through its node, so it is released: %s", container.grant.id, error)
                self.release(container.grant.id)
        self._beat_soon()

    def ended(self, container_id: str, exit: ContainerExit) -> None:
        if container := self.granted.pop(container_id, None):
            if container.launch_task:
                container.launch_task.cancel()
            container.handle.ends(
                container.failure if container.failure and exit.status == ExitStatus.ABORTED else exit
            )

    def release_and_end(self, container: GrantedContainer, exit: ContainerExit) -> None:
        self.release(container.grant.id)
        self.ended(container.grant.id, exit)

    def release(self, container_id: str) -> None:
        self.releases.add(container_id)
        self._beat_soon()

    async def exit_from_node(self, container: GrantedContainer) -> ContainerExit | None:
        """A node remembers an exit for a little while."""
        with suppress(HadoopError):
            async with self._calls:
                return await call(self._node_managers.exit, container.grant)
        return None

    async def close(self) -> None:
        launches = [container.launch_task for container in self.granted.values() if container.launch_task]
        await cancel_all(launches)

    async def _launch(self, container: GrantedContainer) -> None:
        try:
            if not container.start_sent or await self._state(container) is None:
                await self._send_start(container)
            if container.start_sent:
                await self._await_running(container)
        except CannotLaunch as error:
            await self._fail_launch(container, ContainerExit(ExitStatus.INVALID, diagnostics=str(error)))
        except HadoopError as error:
            is_cluster_fault = error.is_network_fault or error.is_a("InvalidToken", "InvalidContainerException")
            status = ExitStatus.ABORTED if is_cluster_fault else ExitStatus.INVALID
            why = f"cannot start it on {container.grant.node}: {error}"
            await self._fail_launch(container, ContainerExit(status, diagnostics=why))
        except Exception as error:
            log.exception("Cannot start %s", container.handle.request.worker)
            why = f"the manager met an error ({type(error).__name__}); see its log"
            await self._fail_launch(container, ContainerExit(ExitStatus.INVALID, diagnostics=why))

    async def _fail_launch(self, container: GrantedContainer, failure: ContainerExit) -> None:
        if not container.start_sent:
            self.release_and_end(container, failure)
            return
        # It may be running, so no replacement may start until YARN reports its end. That cancels this task.
        container.failure = failure
        while True:
            self.release(container.grant.id)  # Again and again, since registering anew forgets a release.
            await asyncio.sleep(_RELEASE_INTERVAL)

    async def _send_start(self, container: GrantedContainer) -> None:
        handle, grant, request = container.handle, container.grant, container.handle.request
        if grant.container is None:
            return  # The ResourceManager has lost it, as the audit will find.
        resources = [await self._staging.resource(shipment) for shipment in request.launch.shipments]
        async with self._calls, container.start_lock:
            if handle.stop_status is not None:
                return
            port = int(handle.notes.get("port", 0)) or (self._pick_port(grant) if request.launch.needs_port else 0)
            command = launch.command_line(request, grant.memory_mb)
            environment = launch.environment(request, grant.memory_mb, grant.node, port)
            handle.note(port=str(port))
            secret = script.secret(request.launch, command, environment, port)
            try:
                await call(self._node_managers.start, grant, secret, resources)
                return
            except HadoopError as error:
                failure = error
        # A node refuses a second start, so a start whose answer was lost ends up here too.
        if await self._state(container) is None:
            raise failure

    async def _await_running(self, container: GrantedContainer) -> None:
        """Its node first fetches the shipments. The heartbeat tells of any end."""
        pause, grant = _FIRST_POLL, container.grant
        while (state := await self._state(container)) in (None, ContainerState.STARTING):
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_POLL)
        if state is ContainerState.RUNNING:
            port = int(container.handle.notes["port"])
            container.handle.runs(grant.node, grant.memory_mb, grant.id, f"{grant.host}:{port}" if port else "")
        self._beat_soon()

    async def _state(self, container: GrantedContainer) -> ContainerState | None:
        """None if its node does not know it, or does not answer."""
        with suppress(HadoopError):
            async with self._calls:
                return await call(self._node_managers.state, container.grant)
        return None

    def _pick_port(self, grant: Grant) -> int:
        taken = {each.handle.notes.get("port") for each in self.granted.values() if each.grant.host == grant.host}
        return next(port for port in random.sample(WORKER_PORTS, len(taken) + 1) if str(port) not in taken)
