"""Compares our containers with the ResourceManager's, which tells of no loss that its restart or our crash hid."""

from __future__ import annotations

import asyncio
import time

from autoscaler.managers.yarn.containers import Containers, Held
from autoscaler.managers.yarn.hadoop.jvm import call
from autoscaler.managers.yarn.hadoop.resource_manager import ResourceManager
from autoscaler.managers.yarn.node_watch import TIME_TO_REJOIN, NodeWatch
from autoscaler.model.protocol import ContainerExit, ExitStatus

_USUAL_PAUSE = 30.0
_PAUSE_IN_DOUBT = 2.0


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
