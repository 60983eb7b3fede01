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

_MOST_CALLS_AT_ONCE = 16
_FIRST_POLL, _LONGEST_POLL = 0.05, 1.0
_SECONDS_BETWEEN_RELEASES = 5.0

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Held:
    handle: ContainerHandle
    grant: Grant
    launching: asyncio.Task[None] | None = None
    sending: asyncio.Lock = field(default_factory=asyncio.Lock)
    failure: ContainerExit | None = None
    """Why its launch failed, while YARN has yet to confirm its release."""

    @property
    def sent(self) -> bool:
        """Whether its node may have been told to start it."""
        return "port" in self.handle.notes


def noted_grant(handle: ContainerHandle) -> Grant | None:
    notes = handle.notes
    if "container" not in notes:
        return None
    return Grant(notes["container"], notes["node"], notes["address"], notes["web"], int(notes["mb"]))


class Containers:
    def __init__(
        self, manager: ResourceManager, node_managers: NodeManagers, staging: Staging, hurry: Callable[[], None]
    ) -> None:
        self.held: dict[str, Held] = {}
        self.releases: set[str] = set()
        """For the next heartbeat."""
        self._manager = manager
        self._node_managers = node_managers
        self._staging = staging
        self._hurry = hurry
        self._calls = asyncio.Semaphore(_MOST_CALLS_AT_ONCE)

    def of(self, handle: ContainerHandle) -> Held | None:
        return self.held.get(handle.notes.get("container", ""))

    def take(self, handle: ContainerHandle, grant: Grant) -> None:
        self.held[grant.id] = held = Held(handle, grant)
        handle.note(
            container=grant.id, node=grant.node, address=grant.address, web=grant.web_address, mb=str(grant.memory_mb)
        )
        handle.granted(grant.node, grant.memory_mb, grant.id)
        self.start(held)

    def start(self, held: Held) -> None:
        handle = held.handle
        if not (held.launching or handle.request.placeholder or handle.report.state is ContainerState.RUNNING):
            held.launching = asyncio.create_task(self._launch(held))

    async def stop(self, held: Held, grace: float) -> None:
        async with held.sending:
            if not held.sent:
                self.give_up(held, ContainerExit(ExitStatus.ABORTED, diagnostics="cancelled before it started"))
                return
        running = held.handle.report.state is ContainerState.RUNNING
        if grace and (running or await self._state(held) is ContainerState.RUNNING):
            try:
                # A ResourceManager that hangs must not put off the kill, which goes straight to the node.
                with suppress(TimeoutError):
                    async with asyncio.timeout(grace):
                        await call(self._manager.terminate, held.grant.id)
            except HadoopError as error:
                why = f"cannot signal it through YARN's ResourceManager: {error}"
                if not error.is_a("ContainerNotFoundException", "ApplicationNotFoundException"):
                    raise ClusterBusy(why) from None
                # Unless it has just ended, the ResourceManager has restarted and not yet heard from the node.
                if await self._state(held) is ContainerState.RUNNING:
                    raise RetryLater(why) from None
        else:
            try:
                await call(self._node_managers.kill, held.grant)
            except HadoopError as error:
                # A release is the second choice: it is reported as the end before the processes are gone.
                log.info("Cannot stop %s through its node, so it is released: %s", held.grant.id, error)
                self.release(held.grant.id)
        self._hurry()

    def ended(self, container_id: str, exit: ContainerExit) -> None:
        if held := self.held.pop(container_id, None):
            if held.launching:
                held.launching.cancel()
            held.handle.ends(held.failure if held.failure and exit.status == ExitStatus.ABORTED else exit)

    def give_up(self, held: Held, exit: ContainerExit) -> None:
        self.release(held.grant.id)
        self.ended(held.grant.id, exit)

    def release(self, container_id: str) -> None:
        self.releases.add(container_id)
        self._hurry()

    async def last_word(self, held: Held) -> ContainerExit | None:
        """A node remembers an exit for a little while."""
        with suppress(HadoopError):
            async with self._calls:
                return await call(self._node_managers.exit, held.grant)
        return None

    async def close(self) -> None:
        launches = [held.launching for held in self.held.values() if held.launching]
        await cancel_all(launches)

    async def _launch(self, held: Held) -> None:
        try:
            if not held.sent or await self._state(held) is None:
                await self._send(held)
            if held.sent:
                await self._await_running(held)
        except CannotLaunch as error:
            await self._abandon(held, ContainerExit(ExitStatus.INVALID, diagnostics=str(error)))
        except HadoopError as error:
            not_its_fault = error.is_network_fault or error.is_a("InvalidToken", "InvalidContainerException")
            status = ExitStatus.ABORTED if not_its_fault else ExitStatus.INVALID
            why = f"cannot start it on {held.grant.node}: {error}"
            await self._abandon(held, ContainerExit(status, diagnostics=why))
        except Exception as error:
            log.exception("Cannot start %s", held.handle.request.worker)
            why = f"the manager met an error ({type(error).__name__}); see its log"
            await self._abandon(held, ContainerExit(ExitStatus.INVALID, diagnostics=why))

    async def _abandon(self, held: Held, failure: ContainerExit) -> None:
        if not held.sent:
            self.give_up(held, failure)
            return
        # It may be running, so no replacement may start until YARN reports its end. That cancels this task.
        held.failure = failure
        while True:
            self.release(held.grant.id)  # Again and again, since registering anew forgets a release.
            await asyncio.sleep(_SECONDS_BETWEEN_RELEASES)

    async def _send(self, held: Held) -> None:
        handle, grant, request = held.handle, held.grant, held.handle.request
        if grant.container is None:
            return  # The ResourceManager has lost it, as the audit will find.
        resources = [await self._staging.resource(shipment) for shipment in request.launch.shipments]
        async with self._calls, held.sending:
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
        if await self._state(held) is None:
            raise failure

    async def _await_running(self, held: Held) -> None:
        """Its node first fetches the shipments. The heartbeat tells of any end."""
        pause, grant = _FIRST_POLL, held.grant
        while (state := await self._state(held)) in (None, ContainerState.STARTING):
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_POLL)
        if state is ContainerState.RUNNING:
            port = int(held.handle.notes["port"])
            held.handle.runs(grant.node, grant.memory_mb, grant.id, f"{grant.host}:{port}" if port else "")
        self._hurry()

    async def _state(self, held: Held) -> ContainerState | None:
        """None if its node does not know it, or does not answer."""
        with suppress(HadoopError):
            async with self._calls:
                return await call(self._node_managers.state, held.grant)
        return None

    def _pick_port(self, grant: Grant) -> int:
        taken = {each.handle.notes.get("port") for each in self.held.values() if each.grant.host == grant.host}
        return next(port for port in random.sample(WORKER_PORTS, len(taken) + 1) if str(port) not in taken)
