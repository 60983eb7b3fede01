"""The one loop that tells the ResourceManager what an application wants, and hands out what comes back."""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import replace

from autoscaler.config.units import format_size
from autoscaler.managers.cluster.handles import ApplicationRecord, ContainerHandle
from autoscaler.managers.cluster.nodes import Target
from autoscaler.managers.yarn.asks import Ask, Asks
from autoscaler.managers.yarn.containers import Containers, Held, noted_grant
from autoscaler.managers.yarn.hadoop.jvm import HadoopError, call
from autoscaler.managers.yarn.hadoop.master import Grant, Master
from autoscaler.managers.yarn.hadoop.node_managers import NodeManagers
from autoscaler.managers.yarn.hadoop.resource_manager import ResourceManager
from autoscaler.managers.yarn.node_watch import TIME_TO_REJOIN, NodeWatch
from autoscaler.managers.yarn.staging import Staging
from autoscaler.model.errors import quoted
from autoscaler.model.protocol import ContainerExit, ExitStatus

# YARN answers only when asked. It is asked often after a change, and then less and less.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _SLOWING = 0.05, 1.0, 1.25

_USUAL_PAUSE = 30.0
_PAUSE_IN_DOUBT = 2.0

log = logging.getLogger(__name__)


class Heartbeat:
    def __init__(
        self,
        manager: ResourceManager,
        master: Master,
        watch: NodeWatch,
        application: ApplicationRecord,
        staging: Staging,
    ) -> None:
        self.asks = Asks()
        self.containers = Containers(manager, NodeManagers(manager, master.node_tokens), staging, self.hurry)
        self._manager = manager
        self._master = master
        self._watch = watch
        self._application = application
        self._application_id = application.notes["application"]
        self._resync = Resync(manager, self._application_id, self.containers, watch)
        self._woken = asyncio.Event()
        self._pause = _SHORTEST_PAUSE
        self._trouble = ""
        self._must_register = False
        self._stopping = False

    async def join(self) -> None:
        """Registers, and adopts whatever an earlier manager left."""
        live = {grant.id: grant for grant in await call(self._master.register)}
        for handle in self._application.handles.values():
            if handle.exit or not handle.submitted:
                continue
            if noted := noted_grant(handle):
                self.containers.take(handle, replace(noted, container=live.pop(noted.id, noted).container))
            elif "ask" in handle.notes:
                self.asks.restore(handle)
            else:
                handle.vanished("the manager stopped before it had asked YARN for it")
        self._take_unclaimed(list(live.values()))

    def ask(self, handle: ContainerHandle, target: Target) -> None:
        self.asks.add(handle, target, self._watch.nodes.known)
        handle.waits(self._waiting_reason())
        self.hurry()

    def hurry(self) -> None:
        self._pause = _SHORTEST_PAUSE
        self._woken.set()

    def stop(self) -> None:
        """`run` returns after the call that is under way."""
        self._stopping = True
        self._woken.set()

    async def run(self) -> None:
        while not self._stopping:
            self._woken.clear()
            try:
                await self._beat()
                self._set_trouble("")
            except HadoopError as error:
                if await self._has_ended(error):
                    return
                self._recover(error)
                await asyncio.sleep(_LONGEST_PAUSE)
            except Exception:
                log.exception("A heartbeat of %s failed", self._application_id)
                await asyncio.sleep(_LONGEST_PAUSE)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._pause):
                    await self._woken.wait()
            self._pause = min(_SLOWING * self._pause, _LONGEST_PAUSE)

    async def _beat(self) -> None:
        master, containers = self._master, self.containers
        self.asks.widen(time.time())
        # The maximum can change, and only registering tells it.
        if self._must_register or (not master.unanswered and any(map(self._excess, self.asks.waiting.values()))):
            await self._register_again()
        if not master.unanswered:
            # One ask that is too large would fail the whole heartbeat.
            asks = [ask for ask in self.asks.waiting.values() if not self._excess(ask)]
            releases, containers.releases = containers.releases, set()
            await call(master.prepare, asks, releases, self.asks.blacklist())
        news = await call(master.heartbeat)
        if news.new_token:
            self._application.note(token=news.new_token)
        if news.nodes_changed:
            self._watch.look_soon()
        for grant in news.grants:
            self._take(grant)
        for container_id, exit in news.exits.items():
            containers.ended(container_id, exit)
        if time.monotonic() >= self._resync.due_at:
            await self._resync.run()

    async def _register_again(self) -> None:
        self._must_register = True
        self._take_unclaimed(await call(self._master.register))
        self._must_register, self._resync.due_at = False, 0.0
        for handle, ask in list(self.asks.waiting.items()):
            if excess := self._excess(ask):
                self._refuse(handle, excess)

    def _take_unclaimed(self, grants: list[Grant]) -> None:
        """One with no token has yet to come in a heartbeat, or is a stray for the audit."""
        for grant in grants:
            if grant.container is not None:
                self._take(grant)

    def _take(self, grant: Grant) -> None:
        if grant.id in self.containers.held:
            return
        handle = self.asks.slot_for(grant.ask_id)
        if handle is None:
            self.containers.release(grant.id)
        elif (target := self.asks.waiting[handle].target).allows(grant.node):
            self.asks.withdraw(handle)
            self.containers.take(handle, grant)
            self.hurry()
        else:
            self.containers.release(grant.id)
            self.ask(handle, target)

    def _excess(self, ask: Ask) -> str:
        master = self._master
        if ask.memory_mb > master.largest_mb:
            return f"it needs {format_size(ask.memory_mb)}, and YARN's maximum is {format_size(master.largest_mb)}"
        if ask.cores > master.most_cores:
            return f"it needs {ask.cores} cores, and YARN's maximum is {master.most_cores}"
        return ""

    def _refuse(self, handle: ContainerHandle, why: str) -> None:
        self.asks.withdraw(handle)
        handle.ends(ContainerExit(ExitStatus.INVALID, diagnostics=why))

    async def _has_ended(self, error: HadoopError) -> bool:
        with suppress(HadoopError):
            if not error.is_network_fault and (ending := await call(self._manager.ending, self._application_id)):
                self._application.lost(ending)
                return True
        return False

    def _recover(self, error: HadoopError) -> None:
        self._resync.due_at = 0.0
        self._set_trouble(f"YARN's ResourceManager at {self._manager.address}: {error}")
        # The client would repeat what was refused for ever, even an ask that has been withdrawn.
        if error.is_a("InvalidResourceRequestException", "InvalidApplicationMasterRequestException"):
            self._must_register = True
        if error.is_a("InvalidLabelResourceRequestException"):
            for handle in list(self.asks.waiting):
                self._refuse(handle, str(error))

    def _set_trouble(self, trouble: str) -> None:
        if trouble == self._trouble:
            return
        if not self._trouble:
            log.warning("Waiting for %s", trouble)
        self._trouble = trouble
        self._watch.look_soon()
        for handle in self.asks.waiting:
            handle.waits(self._waiting_reason())

    def _waiting_reason(self) -> str:
        return self._trouble or f"YARN has yet to find room for it in the queue {quoted(self._manager.options.queue)}"


class Resync:
    """A difference counts when it is seen twice with a heartbeat between, since its news may be on the way."""

    def __init__(self, manager: ResourceManager, application_id: str, containers: Containers, watch: NodeWatch) -> None:
        self.due_at = 0.0
        self._manager = manager
        self._application_id = application_id
        self._containers = containers
        self._watch = watch
        self._missing_since: dict[str, float] = {}
        self._strays: set[str] = set()
        self._listed_nodes: set[str] = set()

    async def run(self) -> None:
        held, now = self._containers.held, time.monotonic()
        live = await call(self._manager.live_containers, self._application_id)
        strays, missing = live - held.keys(), held.keys() - live
        for container_id in strays & self._strays:
            self._containers.release(container_id)
        overdue = [
            held[each]
            for each in missing & self._missing_since.keys()
            if held[each].grant.node in self._listed_nodes or now - self._missing_since[each] > TIME_TO_REJOIN
        ]
        await asyncio.gather(*map(self._write_off, overdue))
        self._strays, self._missing_since = strays, {each: self._missing_since.get(each, now) for each in missing}
        if missing:
            await self._watch.look()
            self._listed_nodes = self._watch.listed
        self.due_at = time.monotonic() + (_PAUSE_IN_DOUBT if strays or missing else _USUAL_PAUSE)

    async def _write_off(self, held: Held) -> None:
        exit = await self._containers.last_word(held)
        self._containers.give_up(held, exit or ContainerExit(ExitStatus.ABORTED, diagnostics="YARN no longer has it"))
